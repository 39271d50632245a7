// Elementwise ops on floats, casts between floats, and appending to a float cache.

INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
INLINE float silu(float x) { return x / (1.0f + expf(-x)); }

// The functions whose code is too long to have eight copies of.
INLINE float long_op(int op, float x, float y) {
    switch (op) {
    case OP_LOG: return logf(x);
    case OP_SIN: return sinf(x);
    case OP_COS: return cosf(x);
    case OP_TANH: return tanhf(x);
    case OP_SQRT: return sqrtf(x);
    case OP_RSQRT: return 1.0f / sqrtf(x);
    case OP_SIGMOID: return sigmoid(x);
    case OP_GELU: return 0.5f * x * (1.0f + erff(x * 0.70710678f));
    // 1 + tanh(u) is 2 sigmoid(2u), which does not cancel for negative u.
    case OP_GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    default: return powf(x, y);
    }
}

INLINE Pack apply(int op, Pack a, Pack b) {
#define CASE(name, result) case name: EACH(i) { float x = a.v[i]; a.v[i] = result; } return a;
    switch (op) {
    CASE(OP_SAME, x)
    CASE(OP_NEG, -x)
    CASE(OP_ABS, fabsf(x))
    CASE(OP_EXP, expf(x))
    CASE(OP_RELU, x < 0.0f ? 0.0f : x)
    CASE(OP_SILU, silu(x))
    CASE(OP_ADD, x + b.v[i])
    CASE(OP_SUB, x - b.v[i])
    CASE(OP_MUL, x * b.v[i])
    CASE(OP_DIV, x / b.v[i])
    CASE(OP_MAXIMUM, max_or_nan(x, b.v[i]))
    CASE(OP_MINIMUM, x < b.v[i] || x != x ? x : b.v[i])
    CASE(OP_SWIGLU, silu(x) * b.v[i])
    }
#undef CASE
    // Passing the values along keeps them in registers, where an index would not.
    ROLLED for (int done = 0; done < PACK; done++) {
        float result = long_op(op, a.v[0], b.v[0]);
        UNROLL for (int i = 1; i < PACK; i++) a.v[i - 1] = a.v[i], b.v[i - 1] = b.v[i];
        a.v[PACK - 1] = result;
    }
    return a;
}

KERNEL(map) {
    i64 shift = read_position(position, &p.position, state, FAULT_APPEND);
    i64 packs = pieces(p.len, PACK), row = ITEM / packs, first = (ITEM - row * packs) * PACK;
    if (row >= p.rows.count || shift < 0) return;
    Place place = place_of(&p.rows, row);
    Bits x = fetch(row_at(a, &p.a, place), first, p.len), y = {{0}};
    if (p.b.row.dtype != ABSENT) y = fetch(row_at(b, &p.b, place), first, p.len);
    Pack result = apply(p.op, widen(x, p.a.row.dtype), widen(y, p.b.row.dtype));
    store_pack(moved(row_at(out, &p.out, place), shift * p.position_stride), first, p.len, result);
}
