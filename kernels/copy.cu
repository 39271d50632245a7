// Moves and conversions.

// Any strided copy. With `repeats` it is the fused repeat-interleave: one read for all the writes.
KERNEL(copy) {
    i64 row = ITEM / p.units, unit = ITEM - row * p.units;
    if (row >= p.rows.count) return;
    Place place = place_of(&p.rows, row);
    Row to = row_at(out, &p.out, place), from = row_at(a, &p.a, place);
    move_unit(to.start + unit * to.step, from.start + unit * from.step, p.unit, p.repeats, p.repeat_stride);
}

INLINE bool is_float(int dtype) { return dtype == F32 || dtype == F16 || dtype == BF16; }

// Toward zero, within what `bits` signed bits hold. NaN gives 0.
INLINE i64 saturated(float value, int bits) {
    i64 most = (i64)(((u64)1 << (bits - 1)) - 1);
    if (value != value) return 0;
    return value >= (float)most ? most : value <= -(float)most ? -most - 1 : (i64)value;
}

// A cast in which one side is not a float, a value to each thread.
KERNEL(convert) {
    i64 row = ITEM / p.len, index = ITEM - row * p.len;
    if (row >= p.rows.count) return;
    Place place = place_of(&p.rows, row);
    Row to = row_at(out, &p.out, place), from = row_at(a, &p.a, place);
    i64 value = is_float(from.dtype) ? saturated(load(from, index), 8 * size_of(to.dtype)) : load_integer(from, index);
    if (is_float(to.dtype)) store(to, index, (float)value);
    else if (to.dtype == I64) AT(i64, to.start + index * to.step) = value;
    else AT(u32, to.start + index * to.step) = (u32)value;
}

KERNEL(dequantize) {
    i64 packs = p.len / PACK, row = ITEM / packs, first = (ITEM - row * packs) * PACK;
    if (row >= p.rows.count) return;
    Place place = place_of(&p.rows, row);
    store_pack(row_at(out, &p.out, place), first, p.len, decode_pack(state, &p.format, row_at(a, &p.a, place), first));
}
