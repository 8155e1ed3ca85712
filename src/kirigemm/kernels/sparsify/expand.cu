// Writes out the dense matrix that the blocks hold.

#include "sparsify/block.cuh"

// A group, from its metadata and its two kept slots, which are the lowest bits of their arguments.
INLINE u64 group_of(u32 nibble, u32 slots) {
    constexpr u32 SLOT_BITS = SLOTS_ARE_BYTES ? 8 : 16, SLOT = (1 << SLOT_BITS) - 1;
    const u64 first = slots & SLOT, second = slots >> SLOT_BITS & SLOT;
    return first << SLOT_BITS * (nibble & 3) | second << SLOT_BITS * (nibble >> 2 & 3);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    expand(const Block* __restrict__ blocks, Element* __restrict__ out, Shape shape) {
    Position position(shape);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const Chunk chunk = position.chunk(blocks, r);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 bit = GROUPS_PER_RUN * (4 * r + i);
            const u32 nibbles = blocks[position.block].metadata[bit / 32][threadIdx.x] >> bit % 32;
            u64 dense = group_of(nibbles, chunk.words[i]);
            if (SLOTS_ARE_BYTES) dense |= group_of(nibbles >> 4, chunk.words[i] >> 16) << 32;
            position.share.runs[r].words[2 * i] = u32(dense);
            position.share.runs[r].words[2 * i + 1] = u32(dense >> 32);
        }
    }
    position.share.store(out, shape, {shape.k, 1, 0});
}
