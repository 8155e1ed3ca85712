// One block of the compressed format. A CTA takes a block, and thread t takes what metadata word t describes:
// 16 columns of two rows that lie 8 apart. Both element types are handled as plain bits.

#include "sparsify/dense.cuh"

using Share = Patch<u16, 2, 2, 8>;

struct alignas(16) Chunk {
    u32 pairs[4];  // the kept values of four groups
};

struct Block {
    Chunk chunks[BLOCK_ROWS][4];
    u32 metadata[THREADS];
};
static_assert(sizeof(Block) == BLOCK_BYTES, "Block must match layout.py");

// Neighbouring CTAs go along the rows, which is how the dense matrix usually lies.
struct Position {
    u32 across, down, row_in_block, quarter;
    u64 block;

    INLINE explicit Position(Shape shape) {
        const u32 blocks_across = (shape.k + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS;
        across = blockIdx.x % blocks_across;
        down = blockIdx.x / blocks_across;
        row_in_block = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
        quarter = threadIdx.x % 4;
        block = u64(across) * ((shape.n + BLOCK_ROWS - 1) / BLOCK_ROWS) + down;
    }

    INLINE Share share() const { return {down * BLOCK_ROWS + row_in_block, across * BLOCK_COLUMNS + 16 * quarter}; }

    // The share's two rows have the same swizzle.
    template <class AnyBlock>
    INLINE auto& chunk(AnyBlock* blocks, int r) const {
        return blocks[block].chunks[row_in_block + 8 * r][quarter ^ (row_in_block >> 1 & 3)];
    }
};

// The two words that hold a group of four.
INLINE u32* group_words(Share& share, int r, int group) { return share.runs[r][group / 2].words + 2 * (group % 2); }
