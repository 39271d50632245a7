// Products of float matrices.

// Few rows by a large matrix, which is bound by reading that matrix: a team of threads, as a rule
// a warp, takes one of its rows.
KERNEL(gemv) {
    SHARED(scratch, TEAM_SCRATCH);
    Corner corner = corner_of(&p, BLOCK_INDEX, FEW_ROWS, BLOCK / p.team);
    i64 column = corner.column + THREAD / p.team, len = column < p.n ? p.k : 0;
    Row weights = matrix_row(b, &p.b, corner.batch, column), inputs = matrix_row(a, &p.a, corner.batch, corner.row);
    int rows = lesser(p.m - corner.row, FEW_ROWS), stride = p.team * PACK;

    Four sums = {{0}};
    i64 first = THREAD % p.team * PACK;
    Bits next = fetch(weights, first, len);
    for (; first < len; first += stride) {
        Pack w = widen(next, weights.dtype);
        next = fetch(weights, first + stride, len);
        FOUR(row) if (row < rows) sums.v[row] = dot_packs(w, load_pack(moved(inputs, row * p.a.pitch), first, len), sums.v[row]);
    }
    store_few(&p, out, bias, corner, sums, scratch);
}

// How a thread reads its pack of each tile of one operand: along whichever axis is adjacent in memory.
typedef struct { Row row; i64 pitch, line, lines; bool wide; } Reader;

INLINE Reader reader_of(Bytes base, const Matrices *matrices, Place batch, i64 line, i64 lines) {
    Reader reader = {row_at(base, &matrices->stack, batch), matrices->pitch, line, lines, false};
    if (reader.pitch == size_of(reader.row.dtype) && reader.row.step != reader.pitch) {
        reader.pitch = reader.row.step, reader.row.step = matrices->pitch, reader.wide = true;
    }
    return reader;
}

INLINE Bits fetch_tile(Reader reader, i64 depth, i64 k) {
    i64 line = reader.line + (reader.wide ? WIDE_LINE : DEEP_LINE);
    depth += reader.wide ? WIDE_DEPTH : DEEP_DEPTH;
    i64 len = line >= reader.lines || depth >= k ? 0 : reader.wide ? reader.lines : k;
    return fetch(moved(reader.row, (reader.wide ? depth : line) * reader.pitch), reader.wide ? line : depth, len);
}

INLINE void store_tile(Reader reader, Shared tile, Bits bits) {
    Pack pack = widen(bits, reader.row.dtype);
    if (reader.wide) store_wide(tile, pack);
    else store_deep(tile, pack);
}

KERNEL(matmul) {
    SHARED(a_tile, TILE_FLOATS);
    SHARED(b_tile, TILE_FLOATS);
    Corner corner = corner_of(&p, BLOCK_INDEX, TILE, TILE);
    Reader left = reader_of(a, &p.a, corner.batch, corner.row, p.m);
    Reader right = reader_of(b, &p.b, corner.batch, corner.column, p.n);

    Square sum = {{{0}}};
    Bits a_bits = fetch_tile(left, 0, p.k), b_bits = fetch_tile(right, 0, p.k);
    for (i64 depth = 0; depth < p.k; depth += TILE_DEPTH) {
        store_tile(left, a_tile, a_bits);
        store_tile(right, b_tile, b_bits);
        BARRIER();
        // The next tiles arrive while these are multiplied.
        a_bits = fetch_tile(left, depth + TILE_DEPTH, p.k), b_bits = fetch_tile(right, depth + TILE_DEPTH, p.k);
        sum = add_product(sum, a_tile, 0, b_tile);
        BARRIER();
    }
    store_square(&p, out, bias, corner, sum);
}
