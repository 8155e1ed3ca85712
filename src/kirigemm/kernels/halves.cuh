// This is the inline PTX that works on the bytes and halves of a word.
//
// No word is tied to an input's register. The copies which that needs make ptxas 13.5 serialise the multiplies.

// Each nibble of `selector` picks one of the eight bytes.
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(low), "r"(high), "r"(selector));
    return low;
}

// ptxas would spend two instructions on either of these, for their two constants.
INLINE u32 and_or(u32 word, u32 mask, u32 bits) {
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(word) : "r"(word), "r"(mask), "r"(bits));
    return word;
}

INLINE u32 and_xor(u32 word, u32 mask, u32 bits) {
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(word) : "r"(word), "r"(mask), "r"(bits));
    return word;
}

INLINE u32 max_halves(u32 x, u32 y) {
    asm("max.u16x2 %0, %1, %2;" : "=r"(x) : "r"(x), "r"(y));
    return x;
}

INLINE u32 f16_from_e4m3_pair(u16 bytes) {
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
    return pair;
}

// The compiler may not move this into the epilogue, where the largest tiles then spill under NVRTC 12.8.
INLINE void quadruple_here(float& value) { asm volatile("mul.rn.f32 %0, %0, 0f40800000;" : "+f"(value)); }

// ---- These round to nearest even, and keep subnormals. With an explicit rounding, no two are ever fused.

template <bool IS_BF16> INLINE u32 subtract_halves(u32 x, u32 y) {
    if constexpr (IS_BF16) asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(x) : "r"(x), "r"(y));
    else asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(x) : "r"(x), "r"(y));
    return x;
}

template <bool IS_BF16> INLINE u32 multiply_halves(u32 x, u32 y) {
    if constexpr (IS_BF16) asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(x) : "r"(x), "r"(y));
    else asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(x) : "r"(x), "r"(y));
    return x;
}

template <bool IS_BF16> INLINE u32 multiply_add_halves(u32 x, u32 y, u32 addend) {
    if constexpr (IS_BF16) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(x) : "r"(x), "r"(y), "r"(addend));
    else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(x) : "r"(x), "r"(y), "r"(addend));
    return x;
}
