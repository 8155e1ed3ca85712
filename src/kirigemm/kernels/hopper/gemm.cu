// The Hopper kernel computes out(a, b) = the sum over k of A[a, k] * B[b, k], through the epilogue.
//
// A and B are wgmma's operands; the host decides which is the weight. Every warp role iterates over the scheduler's
// `Work`. The format says what a stage holds and how it is multiplied, and the epilogue what becomes of the sums.
// source.py puts those parts, the constants in capitals and `Params` ahead of this file.

template <bool IS_A, typename Move>
INLINE void for_each_box(const Params& p, const Inputs& inputs, Origin origin, u32 block, Move move) {
#pragma unroll
    for (u32 piece = 0; piece < (IS_A ? PIECES : 1); ++piece)
        inputs.for_each_box<IS_A>(p, {origin.row + piece * p.size_inner, origin.depth}, block,
                                  [&](const TensorMap& map, Coordinates at, u32 offset) {
                                      move(map, at, piece * PIECE_BYTES + offset);
                                  });
}

// Streams one operand into the pipeline through TMA. Each operand has a thread of its own.
template <bool IS_A> INLINE void produce(const Params& p, const Inputs& inputs, u32 smem, TileCoord first) {
    const bool is_weight = IS_A == bool(p.weights_on_a);
    const u64 policy = is_weight && p.stream_weights ? EVICT_FIRST : DEFAULT_POLICY;
    const Scheduler scheduler{p};
    Pipeline pipeline(smem, p.stages);
    // The CTAs that share the operand take turns to load it.
    const PlaceInUnit own(p, cluster_rank());
    const u32 sharers = IS_A ? p.unit_b : p.unit_a;
    const u16 ctas = IS_A ? p.sharers_of_a << own.a : p.sharers_of_b << own.b * p.unit_a;
    u32 until_turn = IS_A ? own.b : own.a;
    Work work = scheduler.first();
    if (GROUPED && !work) return;
    Origin origin = origin_of<IS_A>(p, GROUPED ? work.coord() : first);

    // Earlier kernels may still be writing the weights, so they cannot be loaded yet. They can be drawn into L2,
    // which stays coherent, and that keeps DRAM busy across the gap between two kernels.
    const u32 prefetch_end = is_weight ? work.steps.begin * BLOCKS + p.prefetch_blocks : 0;
#pragma unroll 1
    for (u32 block = work.steps.begin * BLOCKS; block < prefetch_end; ++block)
        for_each_box<IS_A>(p, inputs, origin, block,
                           [&](const TensorMap& map, Coordinates at, u32) { tma_prefetch(map, at, policy); });
    wait_for_earlier_kernels();

    while (true) {
#if GROUPS_ON_A
        if constexpr (IS_A) pipeline.wait_until_empty(), inputs.begin_tile(pipeline.stage(), origin);
#endif
#pragma unroll 1
        for (u32 step = work.steps.begin; step < work.steps.end; ++step, pipeline.advance()) {
            const u32 blocks = blocks_in_step(p, step);
            pipeline.begin_filling(blocks * (IS_A ? p.block_bytes_a : p.block_bytes_b));
            if (until_turn--) continue;
            until_turn = sharers - 1;
#pragma unroll
            for (u32 i = 0; i < BLOCKS; ++i) {
                const u32 to = pipeline.stage() + (IS_A ? BLOCKS * B_BYTES + i * A_BYTES : i * B_BYTES);
                const auto load = [&](const TensorMap& map, Coordinates at, u32 offset) {
                    tma_load(to + offset, pipeline.full(), ctas, map, at, policy);
                };
                if (i < blocks) for_each_box<IS_A>(p, inputs, origin, step * BLOCKS + i, load);
            }
        }
        if (lends_stage(p, work)) pipeline.begin_filling(0), pipeline.advance();
        work.advance();
        if (!work) break;
        origin = origin_of<IS_A>(p, work.coord());
    }
    // Any sooner, and the next kernel's CTAs would crowd onto whichever SMs this one leaves idle.
    let_next_kernel_start();
    // The other CTAs signal this CTA's barriers to the last, and they must still exist.
    if (sharers > 1) pipeline.wait_until_drained();
}

// Whole warps bring in what TMA cannot: the epilogue's vectors, anything of the format's, and rows of x by an index.
// The gather warp does all three, and x's producer warp helps with the last.
INLINE void gather(const Params& p, const Inputs& inputs, Rows x, const Epilogue& epilogue, TableSlot& slot,
                   bool helps) {
    Pipeline pipeline(slot.smem, p.stages);
    const bool fills_stages = format_gathers(p) || gathers_rows(p);
    RowGatherer rows{p, x.elements, helps};
    wait_for_earlier_kernels();
#pragma unroll 1
    for (Work work = Scheduler{p}.first(); work; work.advance()) {
        const TileCoord coord = work.coord();
        const Gatherer format(p, inputs, coord, gathers_rows(p) ? x.index : nullptr);
        if (gathers_rows(p)) rows.start(x.index, coord);
#pragma unroll 1
        for (u32 step = work.steps.begin; fills_stages && step < work.steps.end; ++step, pipeline.advance()) {
            pipeline.wait_until_empty();
            if (gathers_rows(p)) rows.copy(pipeline.stage(), step);
            if (!helps) format.copy(p, pipeline.stage(), step);
            barrier_arrive_after_copies(pipeline.full());
        }
        if (fills_stages && lends_stage(p, work))
            pipeline.wait_until_empty(), barrier_arrive(pipeline.full()), pipeline.advance();
        if (TABLES && !helps && !work.is_slice()) slot.fill(p, epilogue, coord);
    }
    if (fills_stages) wait_for_copies();
}

INLINE void consume(const Params& p, const Output& out, Sum* workspace, TableSlot& slot, u32 smem, u32 warpgroup) {
    const Scheduler scheduler{p};
    Mainloop mainloop(p, smem, warpgroup);
    TileWriter writer{p, out, warpgroup, {smem}};
    // Working a coordinate out between two tiles would leave the tensor cores idle, and the store warp has its own.
    const bool needs_every_coord = !BUFFERED || ADDS_C || !is_aligned(p);
    const TileCoord last_coord = needs_every_coord ? TileCoord{} : scheduler.last().coord();
    wait_for_earlier_kernels();
#if GROUPED
    clear_rest(p, out.elements);
#endif
#pragma unroll 1
    for (Work work = scheduler.first(); work; work.advance()) {
        const TileCoord coord = needs_every_coord ? work.coord() : last_coord;
        Accumulators acc;
        mainloop.multiply(acc, work.steps, writer);
        if (WARPGROUPS_K > 1 && warpgroup >= WARPGROUPS) continue;
#if SLICES
        if (work.is_slice()) {
            write_slice(p, workspace, work, acc, warpgroup);
            if constexpr (DEFER_STORES) writer.store_pending();
            return;
        }
#else
        if (!GATED && p.split > 1) return reduce_tile(p, out, slot, acc, coord, smem, warpgroup);
#endif
        writer.take(acc, coord, slot);
        if (BUFFERED && work.is_last()) return store_last_tile(writer);
        writer.store_unless_deferred(mainloop.pipeline);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    ENTRY(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_b,
          const __grid_constant__ TensorMap map_out FORMAT_PARAMETERS, OutputElement* elements,
          const __grid_constant__ Params p SCHEDULER_PARAMETERS EPILOGUE_PARAMETERS) {
    const u32 smem = shared_address(shared);
    const u32 warp = warp_uniform(threadIdx.x / 32);
    const Epilogue epilogue = EPILOGUE;
    TableSlot slot{*reinterpret_cast<Tables<TILE_A, TILE_B>*>(shared + TABLES_OFFSET), smem};

    // Unless an earlier kernel is still running, the first load waits for all of this. So it is shared among warps.
    TileCoord first = {};
    if (warp >= CONSUMER_WARPS) {
        if constexpr (!GROUPED) first = Scheduler{p}.first().coord();
    } else if (warp < 4 && elect_one()) {
        if (warp == 0) prefetch_map(map_a), prefetch_map(map_b);
        if (warp == 1) TableSlot::initialise(smem), StorePipeline::initialise(smem);
        if (warp >= 2) Pipeline::initialise(p, smem, warp == 2);
    }
#if GROUPED
    if (warp == CONSUMER_WARPS) fill_group_table(p, ends);
#endif
    if (multicasts(p)) sync_cluster_shared();
    __syncthreads();

    constexpr u32 STORE_WARP = CONSUMER_WARPS + 2, GATHER_WARP = STORE_WARP + BUFFERED;  // after the two producers
    if (warp >= CONSUMER_WARPS) {
        if constexpr (CONSUMER_REGISTERS != 0) shrink_registers<PRODUCER_REGISTERS>();
        const Inputs inputs = INPUTS;
        const bool helps = gathers_rows(p) && warp == CONSUMER_WARPS + !GROUPS_ON_A;
        if (((GATHERS || TABLES || GROUPED) && warp == GATHER_WARP) || helps)
            gather(p, inputs, ROWS_OF_X, epilogue, slot, helps);
        else if (warp == CONSUMER_WARPS && elect_one()) produce<true>(p, inputs, smem, first);
        else if (warp == CONSUMER_WARPS + 1 && elect_one()) produce<false>(p, inputs, smem, first);
        else if (BUFFERED && warp == STORE_WARP && is_aligned(p) && elect_one()) store_tiles(p, map_out, smem);
    } else {
        if constexpr (CONSUMER_REGISTERS != 0) grow_registers<CONSUMER_REGISTERS>();
        consume(p, Output{elements, epilogue}, WORKSPACE, slot, smem, warp / 4);
    }
}
