// Looks for groups with too many non-zeros. If WRITES, it also compresses.
// Set ahead of this text: WRITES, FAULTS, NIBBLE_BY_NONZEROS, and SIGNS, the bits of a word that a zero may have set.

#include "sparsify/block.cuh"

constexpr u32 TOP_BITS = sizeof(Element) == 1 ? 0x80808080 : sizeof(Element) == 2 ? 0x80008000 : 0x80000000;

// The top bit of each element is set where that element is not a zero.
INLINE u32 nonzero_flags(u32 word) { return (((word & ~TOP_BITS) + ~TOP_BITS) | (word & ~SIGNS)) & TOP_BITS; }

// A bit for each non-zero slot of the group that starts at `words`.
INLINE u32 nonzero_slots(const u32* words) {
    if (sizeof(Element) == 1) return (nonzero_flags(words[0]) >> 7) * 0x01020408 >> 24;  // gathers them in the top byte
    if (sizeof(Element) == 4) return (nonzero_flags(words[0]) >> 31) * 3 + (nonzero_flags(words[1]) >> 31) * 12;
    const u32 spread = nonzero_flags(words[0]) >> 15 | nonzero_flags(words[1]) >> 13;
    return (spread | spread >> 15) & 15;
}

// The metadata of a group. Unless faults are ignored, it is 0 for one with too many non-zeros.
INLINE u32 nibble_of(const u32* words) { return NIBBLE_BY_NONZEROS >> 4 * nonzero_slots(words) & 15; }

// The metadata of two words: of one group, or of two groups of bytes.
INLINE u32 nibbles_of(const u32* words) { return nibble_of(words) | (SLOTS_ARE_BYTES ? nibble_of(words + 1) << 4 : 0); }

INLINE u32 kept_slots(const u32* words, u32 nibbles) {
    const u32 pick_bytes = 0x4400 | (nibbles & 3) | (nibbles & 12) << 2 | (nibbles & 48) << 4 | nibbles >> 6 << 12;
    const u32 pick_halves = 0x1010 + 0x22 * (nibbles & 3) + 0x2200 * (nibbles >> 2);
    const u32 kept = __byte_perm(words[0], words[1], SLOTS_ARE_BYTES ? pick_bytes : pick_halves);
    return kept & (nonzero_flags(kept) | ~TOP_BITS);  // -0 becomes +0
}

extern "C" __global__ void __launch_bounds__(THREADS) compress(
    const Element* __restrict__ weights, Block* __restrict__ blocks, void* faults, Shape shape, Strides strides) {
    if (batch_index() >= shape.batches) return;
    Position position(shape);
    Share& share = position.share;
    share.load(weights, shape, strides);

    u32 metadata[PLANES] = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        Chunk chunk;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 nibbles = nibbles_of(share.runs[r].words + 2 * i), bit = GROUPS_PER_RUN * (4 * r + i);
            chunk.words[i] = kept_slots(share.runs[r].words + 2 * i, nibbles);
            metadata[bit / 32] |= nibbles << bit % 32;
        }
        if (WRITES) position.chunk(blocks, r) = chunk;
    }

#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) {
        if (WRITES) blocks[position.block].metadata[plane][threadIdx.x] = metadata[plane];
        // In a legal nibble the second position, its top two bits, is never 0.
        const u32 crowded = ~(metadata[plane] | metadata[plane] << 1) & 0x88888888;
        if (crowded) {
            const int group = 8 * plane + (__ffs(crowded) - 1) / 4, r = group / GROUPS_PER_RUN;
            const u32 column = share.column(r, group % GROUPS_PER_RUN * (RUN_COLUMNS / GROUPS_PER_RUN));
            report_fault<FAULTS>(faults, shape, share.row(r), column);
        }
    }
}
