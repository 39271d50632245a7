// The one decoder of every quantised format. A `Format` says what the bits of a block mean, and a
// `Recipe` where those of one pack lie. Both are derived from the descriptions that the CPU uses.

// A pack's codes, as signed bytes. A value is `scale * (code - bias) + offset`.
typedef struct { u32 word[2]; } Codes;
typedef struct { float scale, offset; } Scaling;

#define EVERY_BYTE 0x01010101u

INLINE int field_byte(u32 field) { return field & 255; }
INLINE int field_shift(u32 field) { return field >> 8 & 7; }
INLINE int field_bits(u32 field) { return field >> 12 & 15; }

// The recipe for the pack that starts at value `first` of a row.
INLINE Recipe recipe_for(Bytes state, const Format *format, i64 first) {
    int pack = ((int)first & ((1 << format->len_shift) - 1)) / PACK;
    uint4 words = AT(uint4, state + format->recipes + pack * sizeof(Recipe));
    Recipe recipe = {words.x, words.y, words.z, words.w};
    return recipe;
}

INLINE Bytes block_at(Row row, const Format *format, i64 first) {
    return row.start + (first >> format->len_shift) * format->bytes;
}

INLINE u32 load_word(Bytes at, int align) {
    if (align >= 4) return AT(u32, at);
    if (align == 2) return AT(u16, at) | (u32)AT(u16, at + 2) << 16;
    return AT(u8, at) | AT(u8, at + 1) << 8 | AT(u8, at + 2) << 16 | (u32)AT(u8, at + 3) << 24;
}

// One field from each of four adjacent bytes.
INLINE u32 load_fields(Bytes at, u32 field, int bits, int align) {
    return load_word(at + field_byte(field), align) >> field_shift(field) & ((1 << bits) - 1) * EVERY_BYTE;
}

// Replaces each byte, which is below 16, by its entry in the format's table.
INLINE u32 look_up(const Format *format, u32 bytes) {
    u32 nibbles = __byte_perm(bytes | bytes >> 4, 0, 0x20) & 0x7777;
    u32 upper = (bytes >> 3 & EVERY_BYTE) * 255;
    return (__byte_perm(format->table[0], format->table[1], nibbles) & ~upper) |
           (__byte_perm(format->table[2], format->table[3], nibbles) & upper);
}

INLINE Codes load_codes(Bytes block, const Format *format, Recipe recipe) {
    Codes codes;
    u32 high = recipe.codes >> 16;
    UNROLL for (int i = 0; i < 2; i++) {
        u32 word = load_fields(block + 4 * i, recipe.codes, format->low_bits, format->align);
        if (format->high_in_one_byte) {
            // The product spreads four bits over four bytes.
            u32 four = AT(u8, block + field_byte(high)) >> 4 * i & 15;
            word |= (four * 0x00204081u & EVERY_BYTE) << format->low_bits;
        } else if (format->high_bits) {
            word |= load_fields(block + 4 * i, high, format->high_bits, format->align) << format->low_bits;
        }
        codes.word[i] = format->has_table ? look_up(format, word) : word;
    }
    return codes;
}

INLINE int load_field(Bytes block, u32 field) {
    return AT(u8, block + field_byte(field)) >> field_shift(field) & ((1 << field_bits(field)) - 1);
}

INLINE int load_field_pair(Bytes block, u32 fields) {
    return load_field(block, fields) | load_field(block, fields >> 16) << field_bits(fields);
}

// 2^(exponent - 128), which is subnormal for the first two.
INLINE float from_exponent(u32 exponent) {
    return __uint_as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
}

// Half of an unsigned E4M3 number. Its bits, moved into an f16's place, read 256 times too small.
INLINE float from_e4m3(u32 byte) { return byte == 0x7f ? 0.0f : from_f16((byte & 0x7f) << 7) * 128.0f; }

INLINE Scaling load_scaling(Bytes block, const Format *format, Recipe recipe) {
    // Adding a negative zero changes no value, not even the sign of a zero.
    Scaling scaling = {0.0f, -0.0f};
    Bytes at = block + recipe.scale_at;
    if (format->scale_kind == SCALE_HALF) scaling.scale = from_f16(AT(u16, at));
    else scaling.scale = format->scale_kind == SCALE_EXPONENT ? from_exponent(AT(u8, at)) : from_e4m3(AT(u8, at));
    if (format->has_sub_scales) {
        scaling.scale *= (load_field_pair(block, recipe.sub_scale) ^ format->sub_flip) - format->sub_bias;
    }
    if (format->offset_kind != OFFSET_NONE) scaling.offset = from_f16(AT(u16, block + format->offset_at));
    if (format->offset_kind == OFFSET_SUBTRACTED) {
        scaling.offset = -(scaling.offset * load_field_pair(block, recipe.sub_offset));
    }
    return scaling;
}

INLINE int code_at(Codes codes, int i) { return (int)(codes.word[i / 4] << (24 - i % 4 * 8)) >> 24; }

// Where a format has an offset the product is exact, so a fused multiply-add gives ggml's bits too.
INLINE Pack decode_pack(Bytes state, const Format *format, Row row, i64 first) {
    Recipe recipe = recipe_for(state, format, first);
    Bytes block = block_at(row, format, first);
    Codes codes = load_codes(block, format, recipe);
    Scaling scaling = load_scaling(block, format, recipe);
    Pack pack;
    EACH(i) pack.v[i] = scaling.scale * (code_at(codes, i) - format->bias) + scaling.offset;
    return pack;
}

// As `load_pack`, for a row that may be quantised.
INLINE Pack load_any_pack(Bytes state, const Format *format, Row row, i64 first, i64 len) {
    if (row.dtype != BLOCKS) return load_pack(row, first, len);
    Pack zeros = {{0}};
    return first < len ? decode_pack(state, format, row, first) : zeros;
}
