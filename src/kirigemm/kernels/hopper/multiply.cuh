// The consumers' main loop. Each warpgroup multiplies SLABS slabs of 64 rows of A by the tile of B.

constexpr u32 PARTS = SPARSE ? 2 : 4;  // instructions for a block of k; each takes 32 bytes of a row of A
constexpr u32 STAGE_PARTS = BLOCKS * PARTS;

// A thread's words of a stage's metadata. FIRST and COUNT choose those that a run of the stage's parts reads.
struct Metadata {
    // Below a matrix with fewer rows than the tile, TMA fills in zeros, which are not legal. This is the least that is.
    static constexpr u32 LEAST = 0x44444444;

    u32 words[BLOCKS][SLABS][PLANES] = {};

    // Where this thread's words start in slot 0.
    static INLINE u32 first_word(const Ring& ring, u32 warpgroup) {
        constexpr u32 START = RING_OFFSET + BLOCKS * B_BYTES + METADATA_OFFSET;
        return SPARSE ? kept(ring.smem + START + warpgroup * SLABS * SLAB_BYTES + threadIdx.x % 128 * 4) : 0;
    }

    INLINE void load(const Ring& ring, u32 first_word) {
        for_each_word<0, STAGE_PARTS>([&](u32 block, u32 slab, u32 plane) {
            const u32 offset = block * A_BYTES + slab * SLAB_BYTES + plane * PLANE_BYTES;
            words[block][slab][plane] = load_shared_u32(first_word + ring.slot * STAGE_BYTES + offset);
        });
    }

    template <u32 FIRST, u32 COUNT> INLINE void take(const Metadata& loaded, u32 least) {
        for_each_word<FIRST, COUNT>([&](u32 block, u32 slab, u32 plane) {
            words[block][slab][plane] = max_here(loaded.words[block][slab][plane], least);
        });
    }

    // A multiply in flight may still read its metadata register, yet ptxas takes that to be free once it is issued.
    // A store that never happens, placed after the wait, keeps the register occupied until then.
    template <u32 FIRST, u32 COUNT> INLINE void hold_until_here(const Ring& ring) const {
        for_each_word<FIRST, COUNT>([&](u32 block, u32 slab, u32 plane) {
            store_shared_if(ring.stages == 0, ring.smem, words[block][slab][plane]);
        });
    }

    // A lone plane serves both parts of its block.
    template <u32 FIRST, u32 COUNT, typename Visit> static INLINE void for_each_word(Visit visit) {
#pragma unroll
        for (u32 i = FIRST * SLABS; SPARSE && i < (FIRST + COUNT) * SLABS; ++i)
            if (const u32 part = i / SLABS; part == FIRST || part % PARTS < PLANES)
                visit(part / PARTS, i % SLABS, part % PLANES);
    }
};

// A warpgroup's operands in one stage, in units of 16 bytes.
struct Stage {
    u32 a16, b16;

    // In a cluster, the high bits of an address name the CTA.
    INLINE Stage(const Ring& ring, u32 warpgroup) {
        b16 = (ring.smem + RING_OFFSET) % (1 << 18) / 16 + ring.slot * (STAGE_BYTES / 16);
        a16 = b16 + BLOCKS * B_BYTES / 16 + warpgroup * (SLABS * SLAB_BYTES / 16);
    }

    INLINE void multiply(Sum (&sums)[TILE_B / 2], const Metadata& metadata, u32 stage_part, u32 slab, bool add) const {
        const u32 block = stage_part / PARTS, part = stage_part % PARTS;
        const u32 word = metadata.words[block][slab][part % PLANES];
        const u32 a_offset = block * A_BYTES + slab * SLAB_BYTES + part * (A_TRANSPOSED ? 16 * A_LINE_BYTES : 32);
        const u32 b_offset = block * B_BYTES + part * (B_TRANSPOSED ? BLOCK_K * B_LINE_BYTES : 128) / PARTS;
        const u64 a_matrix = matrix_descriptor<A_LINE_BYTES, A_TRANSPOSED>(a16 + a_offset / 16);
        const u64 b_matrix = matrix_descriptor<B_LINE_BYTES, B_TRANSPOSED>(b16 + b_offset / 16);
        // Of a lone plane, each part selects its half.
        if (PLANES == 1 && part % 2) wgmma<PLANES == 1>(sums, a_matrix, b_matrix, word, add);
        else wgmma<0>(sums, a_matrix, b_matrix, word, add);
    }

    // Starts the multiplies of a run of the stage's parts, as one group.
    template <u32 FIRST, u32 COUNT>
    INLINE void start(Accumulators& acc, const Metadata& metadata, bool accumulate) const {
        wgmma_fence();
#pragma unroll
        for (u32 i = 0; i < COUNT * SLABS; ++i)
            multiply(acc[i % SLABS], metadata, FIRST + i / SLABS, i % SLABS, accumulate || i >= SLABS);
        wgmma_commit();
    }

    // The same for one slab, and from zero.
    template <u32 COUNT>
    INLINE void start_slab(Sum (&sums)[TILE_B / 2], const Metadata& metadata, u32 slab, u32 first) const {
        wgmma_fence();
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i) multiply(sums, metadata, first + i, slab, i > 0);
        wgmma_commit();
    }
};

INLINE void clear(Accumulators& acc) {
#pragma unroll
    for (u32 i = 0; i < 2 * PAIRS; ++i) acc[i / (TILE_B / 2)][i % (TILE_B / 2)] = 0;
}

// A stage is one group, which stays in flight while the next is started.
INLINE void multiply_dense(Accumulators& acc, Ring& ring, const Releaser& releaser, Steps steps, TileWriter& writer) {
    u32 step = steps.begin, previous = 0;
#pragma unroll 1
    do {
        ring.wait_until_full();
        const Stage stage(ring, writer.warpgroup);
        if (blocks_in_step(writer.p, step) == BLOCKS) stage.start<0, STAGE_PARTS>(acc, {}, step != steps.begin);
        else stage.start<0, PARTS>(acc, {}, step != steps.begin);
        wgmma_wait<1>();
        releaser.release(previous, step != steps.begin);
        writer.store_between_steps();
        previous = ring.slot;
        ring.advance();
    } while (++step < steps.end);
    wgmma_wait<0>();
    releaser.release(previous, true);
}

// A stage is two groups, each with metadata registers of its own, so one is in flight while the other's are renewed.
INLINE void multiply_sparse(Accumulators& acc, Ring& ring, const Releaser& releaser, Steps steps, TileWriter& writer,
                            u32 first_word) {
    constexpr u32 HALF = STAGE_PARTS / 2;
    // The same number, but ptxas cannot know that, and so gives a word that both halves read two registers.
    const u32 second_least = Metadata::LEAST + (ring.stages == 0);
    Metadata loaded, first, second;
    u32 step = steps.begin, previous = 0;
    ring.wait_until_full();
    loaded.load(ring, first_word);
#pragma unroll 1
    while (true) {
        const Stage stage(ring, writer.warpgroup);
        first.take<0, HALF>(loaded, Metadata::LEAST);
        stage.start<0, HALF>(acc, first, step != steps.begin);
        wgmma_wait<1>();
        releaser.release(previous, step != steps.begin);
        second.hold_until_here<HALF, HALF>(ring);
        previous = ring.slot;
        ring.advance();
        if (blocks_in_step(writer.p, step) < BLOCKS) break;

        second.take<HALF, HALF>(loaded, second_least);
        stage.start<HALF, HALF>(acc, second, true);
        writer.store_between_steps();
        if (++step == steps.end) break;
        ring.wait_until_full();
        loaded.load(ring, first_word);
        wgmma_wait<1>();
        first.hold_until_here<0, HALF>(ring);
    }
    wgmma_wait<0>();
    releaser.release(previous, true);
    first.hold_until_here<0, HALF>(ring);
    second.hold_until_here<HALF, HALF>(ring);
}

INLINE void multiply_tile(Accumulators& acc, Ring& ring, const Releaser& releaser, Steps steps, TileWriter& writer,
                          u32 first_word) {
    // The first multiply ignores the accumulators, but ptxas takes it to read them. Clearing them tells it that the
    // last tile's epilogue may have their registers.
    if constexpr (!DEFER_STORES || ADDS_C) clear(acc);
    if constexpr (SPARSE) multiply_sparse(acc, ring, releaser, steps, writer, first_word);
    else multiply_dense(acc, ring, releaser, steps, writer);
#pragma unroll
    for (u32 i = 0; i < 2 * PAIRS; ++i) pin(acc[i / (TILE_B / 2)][i % (TILE_B / 2)]);
}

// The tensor cores keep only about 14 bits of an FP8 sum. So they sum 128 stored elements at a time, a slab after the
// other, and that is added in fp32: a block of a dense matrix, or a stage of two blocks of a compressed one.
INLINE void multiply_tile_promoting(Accumulators& acc, Ring& ring, const Releaser& releaser, Steps steps,
                                    TileWriter& writer, u32 first_word) {
    constexpr u32 RUNS = SPARSE ? 1 : BLOCKS;
    clear(acc);
    u32 step = steps.begin;
#pragma unroll 1
    do {
        ring.wait_until_full();
        const Stage stage(ring, writer.warpgroup);
        Metadata metadata;
        metadata.load(ring, first_word);
        metadata.take<0, STAGE_PARTS>(metadata, Metadata::LEAST);
        const u32 blocks = blocks_in_step(writer.p, step);
#pragma unroll
        for (u32 i = 0; i < RUNS * SLABS; ++i) {
            const u32 run = i / SLABS, slab = i % SLABS;
            if (run == blocks) break;
            Sum sums[TILE_B / 2];
            if (SPARSE && blocks == BLOCKS) stage.start_slab<STAGE_PARTS>(sums, metadata, slab, 0);
            else stage.start_slab<PARTS>(sums, metadata, slab, run * PARTS);
            if (i == 0) writer.store_between_steps();
            wgmma_wait<0>();
            if (slab == SLABS - 1) releaser.release(ring.slot, SPARSE || run + 1 == blocks);
#pragma unroll
            for (u32 j = 0; j < TILE_B / 2; ++j) pin(sums[j]), acc[slab][j] += sums[j];
        }
        metadata.hold_until_here<0, STAGE_PARTS>(ring);
        ring.advance();
    } while (++step < steps.end);
}
