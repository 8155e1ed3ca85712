// Finds the first group with more than two non-zeros. If WRITES, set ahead of this text, it also compresses.

#include "sparsify/block.cuh"

constexpr u32 MAGNITUDES = 0x7fff7fff;

// The sign bit of each half is set where that half is not a zero of either sign.
INLINE u32 nonzero_flags(u32 word) { return ((word & MAGNITUDES) + MAGNITUDES) & ~MAGNITUDES; }

// The metadata of a group, or 0 if it has too many non-zeros.
INLINE u32 nibble_of(const u32* words) {
    const u32 spread = nonzero_flags(words[0]) >> 15 | nonzero_flags(words[1]) >> 13;
    const u32 nonzeros = (spread | spread >> 15) & 15;
    return NIBBLE_BY_NONZEROS >> 4 * nonzeros & 15;
}

INLINE u32 kept_pair(const u32* words, u32 nibble) {
    const u32 pair = __byte_perm(words[0], words[1], 0x1010 + 0x22 * (nibble & 3) + 0x2200 * (nibble >> 2));
    return pair & (nonzero_flags(pair) | MAGNITUDES);  // -0 becomes +0
}

extern "C" __global__ void __launch_bounds__(THREADS) compress(
    const u16* __restrict__ weights, Block* __restrict__ blocks, u64* first_crowded, Shape shape, Strides strides) {
    const Position position(shape);
    Share share = position.share();
    share.load(weights, shape, strides);

    u32 metadata = 0;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        Chunk chunk;
#pragma unroll
        for (int group = 0; group < 4; ++group) {
            const u32* words = group_words(share, r, group);
            const u32 nibble = nibble_of(words);
            chunk.pairs[group] = kept_pair(words, nibble);
            metadata |= nibble << (16 * r + 4 * group);
        }
        if (WRITES) position.chunk(blocks, r) = chunk;
    }
    if (WRITES) blocks[position.block].metadata[threadIdx.x] = metadata;

    // In a legal nibble the second position, its top two bits, is never 0.
    const u32 crowded = ~(metadata | metadata << 1) & 0x88888888;
    if (crowded) {
        const int first = (__ffs(crowded) - 1) / 4;
        report_fault(first_crowded, shape, share.row(first / 4), share.left + 4 * (first % 4));
    }
}
