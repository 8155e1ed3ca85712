// This file says how a tile's sums and its finished elements lie in a thread's registers, and where they go.
//
// The output is seen as lines of elements: "inner" runs along a line and "outer" across lines. `a_is_inner` says which
// operand's rows run along a line. In a warp's 16 rows of a slab, lane 4g + q holds accumulator i at
// row g + 8 (i / 2 % 2) and column 8 (i / 4) + 2q + i % 2.

using Accumulators = Sum[SLABS][TILE_B / 2];

// Accumulators 2i and 2i + 1, counted through the slabs, become pair i.
constexpr u32 PAIRS_PER_SLAB = TILE_B / 4, PAIRS = OUT_SLABS * PAIRS_PER_SLAB;
using Pairs = OutputPair[PAIRS];

struct Place {
    u32 a, b;
};

// Where in the tile a thread's first pair lies, and where each lies from there.
INLINE Place first_place(u32 warpgroup) {
    return {warpgroup * OUT_SLABS * SLAB_ROWS + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4,
            threadIdx.x % 4 * 2};
}

INLINE Place place_of(u32 pair) {
    return {pair / PAIRS_PER_SLAB * SLAB_ROWS + pair % 2 * 8, pair % PAIRS_PER_SLAB / 2 * 8};
}

// Whether every line of the output is a whole number of aligned 16-byte pieces.
INLINE bool is_aligned(const Params& p) { return (BUFFERED && !GENERAL) || p.out_aligned; }

struct Output {
    OutputElement* elements;
    const Epilogue epilogue;

    INLINE OutputElement* at(const Params& p, u32 batch, u32 inner, u32 outer) const {
        return elements + batch_offset(p.batches, p.out_batches, batch) + inner * p.stride_inner +
               outer * p.stride_outer;
    }
};
