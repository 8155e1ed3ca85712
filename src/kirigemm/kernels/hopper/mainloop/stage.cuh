// The formats share the boxes of a plain operand, and multiplies whose operands both lie in a stage.
//
// A stage holds BLOCKS blocks of k from B, then as many from A. A part is one instruction's share of a block. A format
// defines `Inputs`, which lists the boxes of a block or of a piece of it, and `Mainloop`, which multiplies a range of
// steps.

[[maybe_unused]] constexpr u32 STAGE_PARTS = BLOCKS * PARTS;

// Where a tile starts in an operand's map. Its third coordinate, the depth, counts the matrices of a batch.
struct Origin {
    u32 row, depth;
};

template <bool IS_A> INLINE Origin origin_of(const Params& p, TileCoord coord) {
    return {IS_A ? first_row_of(coord) : coord.b, batch_offset(p.batches, IS_A ? p.a_depths : p.b_depths, coord.batch)};
}

// Calls `move(map, coordinates, offset in shared memory)` for each box of one block of a plain operand.
template <bool IS_A, typename Move>
INLINE void for_each_plain_box(const Params& p, const TensorMap& map, Origin origin, u32 block, Move move) {
    if constexpr (IS_A ? A_TRANSPOSED : B_TRANSPOSED) {
        constexpr u32 LINE_BYTES = IS_A ? A_LINE_BYTES : B_LINE_BYTES, BOX_BYTES = BLOCK_K * LINE_BYTES;
        const u32 loaded_bytes = CUTS_BLOCK ? BOX_BYTES / PARTS * p.parts : BOX_BYTES;
#pragma unroll
        for (u32 box = 0; box < (IS_A ? PIECE_BYTES : B_BYTES) / BOX_BYTES; ++box)
            if (box * loaded_bytes < (IS_A ? p.block_bytes_a / PIECES : p.block_bytes_b))
                move(map, {origin.row + box * LINE_BYTES / 2, block * BLOCK_K, origin.depth}, box * BOX_BYTES);
    } else {
        move(map, {block * BLOCK_K, origin.row, origin.depth}, 0);
    }
}

// Gives where a warpgroup's slab has its share of something in a block of A, of which each slab has `bytes`.
INLINE u32 slab_offset(u32 warpgroup, u32 slab, u32 bytes) {
    return PIECES == 2 ? warpgroup * bytes + slab * PIECE_BYTES : (warpgroup * SLABS + slab) * bytes;
}

// Stands in for the metadata of an A that has none.
struct NoMetadata {
    INLINE void multiply(auto& sums, u64 a, u64 b, u32, u32, u32, bool add) const { wgmma(sums, a, b, add); }
};

// A warpgroup's operands in one stage, in units of 16 bytes.
struct Stage {
    u32 a16, b16;

    // In a cluster, the high bits of an address name the CTA.
    INLINE Stage(const Pipeline& pipeline, u32 warpgroup) {
        b16 = (pipeline.smem + STAGES_OFFSET) % (1 << 18) / 16 + pipeline.slot * (STAGE_BYTES / 16);
        a16 = b16 + BLOCKS * B_BYTES / 16 + warpgroup * (slab_offset(1, 0, SLAB_BYTES) / 16);
    }

    // A part takes 32 bytes of each row of A.
    template <typename Metadata>
    INLINE void multiply(Sum (&sums)[TILE_B / 2], const Metadata& metadata, u32 stage_part, u32 slab, bool add) const {
        const u32 block = stage_part / PARTS, part = stage_part % PARTS;
        const u32 a_offset =
            block * A_BYTES + slab_offset(0, slab, SLAB_BYTES) + part * (A_TRANSPOSED ? 16 * A_LINE_BYTES : 32);
        const u32 b_offset = block * B_BYTES + part * (B_TRANSPOSED ? BLOCK_K * B_LINE_BYTES : 128) / PARTS;
        const u64 a_matrix = matrix_descriptor<A_LINE_BYTES, A_TRANSPOSED>(a16 + a_offset / 16);
        const u64 b_matrix = matrix_descriptor<B_LINE_BYTES, B_TRANSPOSED>(b16 + b_offset / 16);
        metadata.multiply(sums, a_matrix, b_matrix, block, slab, part, add);
    }

    // Starts the multiplies of a run of the stage's parts, and commits them together.
    template <u32 FIRST, u32 COUNT, typename Metadata = NoMetadata>
    INLINE void start(Accumulators& acc, bool accumulate, const Metadata& metadata = {}) const {
        wgmma_fence();
#pragma unroll
        for (u32 i = 0; i < COUNT * SLABS; ++i)
            multiply(acc[i % SLABS], metadata, FIRST + i / SLABS, i % SLABS, accumulate || i >= SLABS);
        wgmma_commit();
    }

    // Does the same for one slab, and from zero.
    template <u32 COUNT, typename Metadata = NoMetadata>
    INLINE void start_slab(Sum (&sums)[TILE_B / 2], u32 slab, u32 first, const Metadata& metadata = {}) const {
        wgmma_fence();
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i) multiply(sums, metadata, first + i, slab, i > 0);
        wgmma_commit();
    }
};

// A format that needs copies which TMA cannot make defines its own.
#if !GATHERS
struct Gatherer {
    INLINE Gatherer(const Params&, const struct Inputs&, TileCoord, const int*) {}
    INLINE void copy(const Params&, u32, u32) const {}
};
#endif
