// The consumers' main loop. Each warpgroup multiplies SLABS slabs of 64 rows of A by the tile of B.

constexpr u32 PARTS = SPARSE ? 2 : 4;  // instructions for a block of k; each takes 32 bytes of a row of A

// A warpgroup's operands in one stage.
struct Stage {
    u32 slabs, b;
    u32 metadata[BLOCKS][SLABS][PLANES] = {};

    INLINE Stage(const Ring& ring, u32 warpgroup)
        : slabs(ring.stage() + BLOCKS * B_BYTES + warpgroup * SLABS * SLAB_BYTES), b(ring.stage()) {
        // Below a matrix with fewer rows than the tile, TMA fills in zeros, which are not legal metadata.
        // 0x44444444 is the least word that is.
        for_each_word([&](u32& word, u32 offset) {
            word = max(load_shared_u32(slabs + offset + threadIdx.x % 128 * 4), 0x44444444u);
        });
    }

    // A multiply in flight may still read its metadata register, yet ptxas takes that to be free once it is issued.
    // A store that never happens, placed after the wait, keeps the register occupied until then.
    INLINE void hold_until_here(const Ring& ring) {
        for_each_word([&](u32& word, u32) { store_shared_if(ring.stages == 0, ring.smem, word); });
    }

    template <typename Visit> INLINE void for_each_word(Visit visit) {
#pragma unroll
        for (u32 i = 0; SPARSE && i < BLOCKS * SLABS * PLANES; ++i) {
            const u32 block = i / (SLABS * PLANES), slab = i / PLANES % SLABS, plane = i % PLANES;
            visit(metadata[block][slab][plane], block * A_BYTES + slab * SLAB_BYTES + METADATA_OFFSET + plane * PLANE_BYTES);
        }
    }

    INLINE void multiply(Sum (&sums)[TILE_B / 2], u32 block, u32 part, u32 slab, bool add) const {
        // In a cluster, the high bits of an address name the CTA.
        const u32 a16 = slabs % (1 << 18) / 16, b16 = b % (1 << 18) / 16;
        const u32 a_offset = block * A_BYTES + slab * SLAB_BYTES + part * (A_TRANSPOSED ? 16 * A_LINE_BYTES : 32);
        const u32 b_offset = block * B_BYTES + part * (B_TRANSPOSED ? BLOCK_K * B_LINE_BYTES : 128) / PARTS;
        const u64 a_matrix = matrix_descriptor<A_LINE_BYTES, A_TRANSPOSED>(a16 + a_offset / 16);
        const u64 b_matrix = matrix_descriptor<B_LINE_BYTES, B_TRANSPOSED>(b16 + b_offset / 16);
        // One plane of metadata serves two instructions, which select their halves of it.
        if (PLANES == 1 && part % 2) wgmma<PLANES == 1>(sums, a_matrix, b_matrix, metadata[block][slab][0], add);
        else wgmma<0>(sums, a_matrix, b_matrix, metadata[block][slab][part % PLANES], add);
    }

    // Starts the multiplies of the first COUNT blocks, as one group.
    template <u32 COUNT> INLINE void start(Accumulators& acc, bool accumulate) const {
        wgmma_fence();
#pragma unroll
        for (u32 i = 0; i < COUNT * PARTS * SLABS; ++i)
            multiply(acc[i % SLABS], i / (SLABS * PARTS), i / SLABS % PARTS, i % SLABS, accumulate || i >= SLABS);
        wgmma_commit();
    }

    // The same for one slab, from block `first` on and from zero.
    template <u32 COUNT> INLINE void start_slab(Sum (&sums)[TILE_B / 2], u32 slab, u32 first) const {
        wgmma_fence();
#pragma unroll
        for (u32 i = 0; i < COUNT * PARTS; ++i) multiply(sums, first + i / PARTS, i % PARTS, slab, i > 0);
        wgmma_commit();
    }
};

INLINE void clear(Accumulators& acc) {
#pragma unroll
    for (u32 i = 0; i < 2 * PAIRS; ++i) acc[i / (TILE_B / 2)][i % (TILE_B / 2)] = 0;
}

// A dense kernel keeps one group in flight while it starts the next. A sparse one lets each finish, which frees the
// stage and the metadata registers sooner; its warpgroups cover each other's gaps.
INLINE void multiply_tile(Accumulators& acc, Ring& ring, const Releaser& releaser, Steps steps, TileWriter& writer) {
    // The first multiply ignores the accumulators, but ptxas takes it to read them. Clearing them tells it that the
    // last tile's epilogue may have their registers.
    if constexpr (!DEFER_STORES || ADDS_C) clear(acc);
    u32 step = steps.begin, previous = 0;
#pragma unroll 1
    do {
        ring.wait_until_full();
        Stage stage(ring, writer.warpgroup);
        if (blocks_in_step(writer.p, step) == BLOCKS) stage.start<BLOCKS>(acc, step != steps.begin);
        else stage.start<1>(acc, step != steps.begin);
        if constexpr (!SPARSE) {
            wgmma_wait<1>();
            releaser.release(previous, step != steps.begin);
        }
        if constexpr (DEFER_STORES)
            if (writer.pending()) writer.store_round();
        if constexpr (SPARSE) {
            wgmma_wait<0>();
            releaser.release(ring.slot, true);
            stage.hold_until_here(ring);
        }
        previous = ring.slot;
        ring.advance();
    } while (++step < steps.end);
    if constexpr (!SPARSE) {
        wgmma_wait<0>();
        releaser.release(previous, true);
    }
#pragma unroll
    for (u32 i = 0; i < 2 * PAIRS; ++i) pin(acc[i / (TILE_B / 2)][i % (TILE_B / 2)]);
}

// The tensor cores keep only about 14 bits of an FP8 sum. So they sum 128 stored elements at a time, a slab after the
// other, and that is added in fp32: a block of a dense matrix, or a stage of two blocks of a compressed one.
INLINE void multiply_tile_promoting(Accumulators& acc, Ring& ring, const Releaser& releaser, Steps steps,
                                    TileWriter& writer) {
    constexpr u32 RUNS = SPARSE ? 1 : BLOCKS;
    clear(acc);
    u32 step = steps.begin;
#pragma unroll 1
    do {
        ring.wait_until_full();
        Stage stage(ring, writer.warpgroup);
        const u32 blocks = blocks_in_step(writer.p, step);
#pragma unroll
        for (u32 i = 0; i < RUNS * SLABS; ++i) {
            const u32 run = i / SLABS, slab = i % SLABS;
            if (run == blocks) break;
            Sum sums[TILE_B / 2];
            if (SPARSE && blocks == BLOCKS) stage.start_slab<BLOCKS>(sums, slab, 0);
            else stage.start_slab<1>(sums, slab, run);
            if constexpr (DEFER_STORES)
                if (i == 0 && writer.pending()) writer.store_round();
            wgmma_wait<0>();
            if (slab == SLABS - 1) releaser.release(ring.slot, SPARSE || run + 1 == blocks);
#pragma unroll
            for (u32 j = 0; j < TILE_B / 2; ++j) pin(sums[j]), acc[slab][j] += sums[j];
        }
        stage.hold_until_here(ring);
        ring.advance();
    } while (++step < steps.end);
}
