// Writes out the dense matrix that the blocks hold.

#include "sparsify/block.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    expand(const Block* __restrict__ blocks, u16* __restrict__ out, Shape shape) {
    const Position position(shape);
    Share share = position.share();
    const u32 metadata = blocks[position.block].metadata[threadIdx.x];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const Chunk chunk = position.chunk(blocks, r);
#pragma unroll
        for (int group = 0; group < 4; ++group) {
            const u32 nibble = metadata >> (16 * r + 4 * group) & 15, pair = chunk.pairs[group];
            const u64 four = u64(pair & 0xffff) << 16 * (nibble & 3) | u64(pair >> 16) << 16 * (nibble >> 2);
            u32* words = group_words(share, r, group);
            words[0] = u32(four);
            words[1] = u32(four >> 32);
        }
    }
    share.store(out, shape);
}
