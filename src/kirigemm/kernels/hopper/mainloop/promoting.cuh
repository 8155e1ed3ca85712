// The tensor cores keep only about 14 bits of an FP8 sum. So they sum one block at a time, and that is added in fp32.
//
// `Factors` reads what a block's sums are multiplied by. A warpgroup has nothing in flight between two stages, and
// shared memory answers slowly while wgmma reads it. So the factors are asked for before the multiplies, and the next
// stage's barrier is tested during the last one.

#if OVERLAPS_SUMS
// With registers for two sets of sums, one block is multiplied while the last is added.
template <typename Factors>
INLINE void multiply_promoting(auto& consumer, Accumulators& acc, Steps steps, TileWriter& writer) {
    static_assert(SLABS == 1);
    struct Block {
        Sum sums[TILE_B / 2];
        Factors factors;
        u32 slot;
        bool ends_stage;
    } even, odd;
    Pipeline& pipeline = consumer.pipeline;
    u32 left = min(steps.end * BLOCKS, consumer.p.blocks) - steps.begin * BLOCKS;
    const auto start = [&](Block& block, u32 place) {
        if (place == 0) pipeline.wait_until_full();
        block.factors.load(pipeline.stage(), place, consumer);
        Stage(pipeline, consumer.warpgroup).start_slab<PARTS>(block.sums, 0, place * PARTS);
        block.slot = pipeline.slot, block.ends_stage = --left == 0 || place == BLOCKS - 1;
        if (block.ends_stage) pipeline.advance();
    };
    const auto finish = [&](Block& block) {
        block.factors.finish_reading(), consumer.release(block.slot, block.ends_stage);
#pragma unroll
        for (u32 i = 0; i < TILE_B / 2; ++i) pin(block.sums[i]), acc[0][i] += block.sums[i] * block.factors.of(0, i);
    };
    start(even, 0);
    clear(acc);
#pragma unroll 1
    while (left >= 2) {
        start(odd, BLOCKS - 1), wgmma_wait<1>(), finish(even);
        start(even, 0), wgmma_wait<1>(), finish(odd);
        writer.store_between_steps();
    }
    if (left) start(odd, BLOCKS - 1), wgmma_wait<1>(), finish(even), wgmma_wait<0>(), finish(odd);
    else wgmma_wait<0>(), finish(even);
}
#else
template <typename Factors>
INLINE void multiply_promoting(auto& consumer, Accumulators& acc, Steps steps, TileWriter& writer) {
    Pipeline& pipeline = consumer.pipeline;
    clear(acc);
    u32 step = steps.begin;
    bool is_full = false;
#pragma unroll 1
    do {
        if (!is_full) pipeline.wait_until_full();
        Factors factors;
        factors.load(pipeline.stage(), 0, consumer);
        const Stage stage(pipeline, consumer.warpgroup);
        const u32 blocks = blocks_in_step(consumer.p, step), slot = pipeline.slot, start = pipeline.stage();
        pipeline.advance();
#pragma unroll
        for (u32 i = 0; i < BLOCKS * SLABS; ++i) {
            const u32 block = i / SLABS, slab = i % SLABS;
            if (block == blocks) break;
            if (block > 0 && slab == 0) factors.load(start, block, consumer);
            Sum sums[TILE_B / 2];
            stage.start_slab<PARTS>(sums, slab, block * PARTS);
            if (i == 0) writer.store_between_steps();
            if (i == BLOCKS * SLABS - 1) is_full = pipeline.is_full();
            wgmma_wait<0>();
            if (slab == SLABS - 1) factors.finish_reading(), consumer.release(slot, block + 1 == blocks);
            if (slab == 0) factors.combine_after(sums[0], consumer.p);
#pragma unroll
            for (u32 j = 0; j < TILE_B / 2; ++j) pin(sums[j]), acc[slab][j] += sums[j] * factors.of(slab, j);
        }
    } while (++step < steps.end);
}
#endif
