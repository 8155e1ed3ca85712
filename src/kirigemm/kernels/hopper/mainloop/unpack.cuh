// Turns codes into wgmma's A operand: (code - zero point) * scale, rounded once to x's type, two elements to a
// register.
//
// The difference is exact in 16 bits. It is scaled there if x's type holds the scale, or a sum of two such numbers
// does; otherwise in fp32.

constexpr bool SCALE_FITS = SCALE_TYPE == X_TYPE || SCALE_TYPE == E4M3 || (SCALE_TYPE == E8M0 && X_TYPE == BF16);
constexpr bool SCALES_IN_TWO = CODE_BITS == 4 && SCALE_TYPE == FP16 && X_TYPE == BF16;
constexpr bool SCALES_IN_FP32 = !SCALES_IN_TWO && (!SCALE_FITS || (CODE_BITS == 8 && X_TYPE == BF16));
constexpr bool IN_BF16 = X_TYPE == BF16 && !SCALES_IN_FP32;  // or else the difference is in fp16

// The least number whose last bit counts ones, in both halves: 128 or 1024. A small integer in its low bits adds to it.
constexpr u32 BIAS = IN_BF16 ? 0x43004300 : 0x64006400;

// The integers of a thread's second row are the high nibbles of their bytes, and are read where they lie. In bf16 that
// makes them subnormal, and the greatest power of two brings them up only to a quarter. The row's sums make up for it.
constexpr bool QUARTERS_SECOND_ROW = CODE_BITS == 4 && CODE_IS_INTEGER && IN_BF16;
constexpr u32 HIGH_FACTOR = IN_BF16 ? 0x7f007f00 : 0x2c002c00;  // 2^127 or 1 / 16

// Gives what takes the zero point off a high nibble: minus a quarter of it, or minus 64 more than it.
INLINE u32 high_addend(u32 biased_zero) {
    if constexpr (!ZERO_POINTS) return IN_BF16 ? 0xc000c000 : 0xd480d480;
    else if constexpr (IN_BF16) return multiply_add_halves<true>(biased_zero, 0xbe80be80, 0x42004200);
    else return subtract_halves<false>(0x63806380, biased_zero);
}

INLINE u32 both_halves(u32 pair, u32 half) { return permute_bytes(pair, 0, half ? 0x3232 : 0x1010); }

// Holds what a thread's two rows need for one group, as it is stored.
struct StoredGroup {
    ScalePair scales;
    u32 zeros;

    INLINE void load(u32 scales_address, u32 zeros_address) {
        scales.load(scales_address);
        if constexpr (ZERO_POINTS)
            zeros = CODE_BITS == 4 ? load_shared_u8(zeros_address) : load_shared_u16(zeros_address);
    }
};

// Holds the same for one row, ready to use.
struct RowScale {
    u32 biased_zero, high, low;
    float wide;

    INLINE RowScale(const StoredGroup& group, u32 row) {
        if constexpr (CODE_BITS == 4) biased_zero = BIAS + (ZERO_POINTS ? group.zeros >> 4 * row & 15 : 8) * 0x10001;
        else biased_zero = (BIAS | 0x00800080) ^ (ZERO_POINTS ? group.zeros >> 8 * row & 255 : 0) * 0x10001;
        wide = group.scales.value(row);
        if constexpr (SCALES_IN_TWO) {
            high = pack_bf16(wide, wide);
            const float rest = wide - __uint_as_float(high << 16);
            low = pack_bf16(rest, rest);
        } else if constexpr (!SCALES_IN_FP32) {
            high = both_halves(group.scales.halves<X_TYPE>(), row);
        }
    }

    INLINE u32 times(u32 pair) const {
        if constexpr (SCALES_IN_TWO) return multiply_add_halves<true>(pair, high, multiply_halves<true>(pair, low));
        else if constexpr (!SCALES_IN_FP32) return multiply_halves<IN_BF16>(pair, high);
        const float first = from_f16(pair) * wide, second = from_f16(pair >> 16) * wide;
        return X_TYPE == BF16 ? pack_bf16(first, second) : pack_f16(first, second);
    }
};

// Unpacks nibbles i and i + 4 of a word.
INLINE u32 from_nibbles(u32 word, u32 i, const RowScale& row) {
    if constexpr (CODE_IS_INTEGER) {
        const u32 bytes = word >> 8 * (i / 2);
        if (i % 2 == 0) return row.times(subtract_halves<IN_BF16>(and_or(bytes, 0x000f000f, BIAS), row.biased_zero));
        const u32 high = IN_BF16 ? bytes & 0x00f000f0 : and_or(bytes, 0x00f000f0, BIAS);
        return row.times(multiply_add_halves<IN_BF16>(high, HIGH_FACTOR, high_addend(row.biased_zero)));
    } else if constexpr (IN_BF16) {
        // An e2m1 number's bits, put in a wider float's sign and lowest exponents, are that number times a power of
        // two. One multiplication shifts them to both places.
        const u32 nibbles = word >> 8 * (i / 2) & 0x000f000f << 4 * (i % 2);
        return row.times(multiply_halves<true>(nibbles * (0x1040 >> 4 * (i % 2)) & 0x81c081c0, 0x7e807e80));
    } else {
        const u32 signs = word << (12 - 4 * i), tiny = and_or(signs >> 3, 0x0e000e00, signs & 0x80008000);
        return row.times(multiply_halves<false>(tiny, 0x74007400));
    }
}

// Unpacks this thread's two bytes of the eight in `low` and `high`.
INLINE u32 from_bytes(u32 low, u32 high, const RowScale& row) {
    const u32 first = threadIdx.x % 4 * 2;
    if constexpr (!CODE_IS_INTEGER) return row.times(f16_from_e4m3_pair(permute_bytes(low, high, first * 0x11 + 0x10)));
    const u32 biased = and_xor(permute_bytes(low, high, first * 0x101 + 0x100), 0x00ff00ff, BIAS | 0x00800080);
    return row.times(subtract_halves<false>(biased, row.biased_zero));
}
