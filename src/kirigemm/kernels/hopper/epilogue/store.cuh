// Elements of 16 bits are stored in rounds of one slab by ROUND columns from each warpgroup, through swizzled
// buffers.

constexpr u32 ROUNDS_PER_SLAB = TILE_B / ROUND, ROUNDS = OUT_SLABS * ROUNDS_PER_SLAB;
constexpr u32 MATRICES = ROUND == 8 ? 2 : 4;  // of 8 x 8 elements, in one stmatrix

// Where TMA expects an element, in a box whose lines are `line` elements long and swizzled at that width.
INLINE u32 swizzled(u32 line, u32 inner, u32 outer) {
    const u32 offset = (outer * line + inner) * 2;
    return offset ^ (offset / 128 & (line / 8 - 1)) * 16;
}

// Where in a slab the line of a matrix starts that this thread addresses in the first stmatrix.
INLINE Place first_matrix_place(bool a_is_inner) {
    const u32 matrix = threadIdx.x / 8 % MATRICES, line = threadIdx.x % 8;
    // A gate of alternate rows leaves a warp with eight in each half of the slab.
    const u32 warp = threadIdx.x % 128 / 32;
    const u32 a = GATED && PIECES == 1 ? warp * 8 + matrix % 2 * 32 : warp * 16 + matrix % 2 * 8, b = matrix / 2 * 8;
    return a_is_inner ? Place{a, b + line} : Place{a + line, b};
}

INLINE u32 first_matrix_line(bool a_is_inner) {
    const auto [a, b] = first_matrix_place(a_is_inner);
    return a_is_inner ? swizzled(SLAB_ROWS, a, b) : swizzled(ROUND, b, a);
}

INLINE Place place_of_round(TileCoord tile, u32 warpgroup, u32 round) {
    const u32 slab = warpgroup * OUT_SLABS + round / ROUNDS_PER_SLAB;
    return {tile.a + slab * SLAB_ROWS, tile.b + round % ROUNDS_PER_SLAB * ROUND};
}

// A grouped output is one matrix. Its stores need to know where the group ends instead.
INLINE u32 depth_of(const Params& p, TileCoord tile) {
    return GROUPED ? outer_end(p, tile) : batch_offset(p.batches, p.out_depths, GENERAL ? tile.batch : 0);
}

INLINE void send(const Params& p, const TensorMap& map, Place coord, u32 depth, u32 buffer) {
    const u32 inner = p.a_is_inner ? coord.a : coord.b, outer = p.a_is_inner ? coord.b : coord.a;
    if constexpr (GROUPED) {
        // This map is as high as a box, starts that far above the output, and moves down a line with each depth. So
        // the coordinates can put its lower edge at the group's end, where TMA then cuts the box short.
        constexpr u32 HEIGHT = GROUPS_ON_A ? SLAB_ROWS : ROUND;
        const u32 lines = min(depth - outer, HEIGHT);
        if (inner < p.size_inner && outer < depth) tma_store(map, {inner, HEIGHT - lines, outer + lines}, buffer);
    } else if (inner < p.size_inner && outer < p.size_outer) {
        tma_store(map, {inner, outer, depth}, buffer);
    }
}

// If a tile cannot wait in registers and the buffers are too few for it, its first rounds leave through a stage. The
// producers pass over one slot after the tile's last step, and the store warp releases that in the consumers' place.
INLINE bool lends_stage(const Params& p, const Work& work) {
    return LENT_ROUNDS > 0 && is_aligned(p) && !work.is_last() && !work.is_slice();
}

INLINE u32 lent_buffer(const Pipeline& pipeline, u32 warpgroup, u32 round) {
    return pipeline.stage() + (round * WARPGROUPS + warpgroup) * BUFFER_BYTES;
}

// One thread of the store warp takes every tile but the last from the buffers to the output. While a consumer does
// anything but multiply, the tensor cores soon run dry, so it is left as little of this as can be.
INLINE void store_tiles(const Params& p, const TensorMap& map, u32 smem) {
    constexpr u32 LAG = BUFFERS > 1;  // rounds whose buffers TMA may still be reading
    StorePipeline buffers{smem};
    Pipeline lent(smem, p.stages);
    u32 unreleased = 0;  // the barrier of the last round's buffers
#pragma unroll 1
    for (Work work = Scheduler{p}.first(); !work.is_last() && !work.is_slice(); work.advance()) {
        prefetch_map(map);
        const TileCoord tile = work.coord();
        const u32 depth = depth_of(p, tile);
        if constexpr (LENT_ROUNDS > 0) {
            lent.slot = (lent.slot + p.steps) % p.stages;
            barrier_wait(buffers.lent_full(), lent.parity);
            fence_async_proxy();
#pragma unroll 1
            for (u32 round = 0; round != LENT_ROUNDS; ++round)
#pragma unroll
                for (u32 group = 0; group < WARPGROUPS; ++group)
                    send(p, map, place_of_round(tile, group, round), depth, lent_buffer(lent, group, round));
            tma_commit();
            tma_wait_for_reads<0>();
#pragma unroll 1
            for (u32 rank = 0; rank < p.unit_tiles; ++rank)
                barrier_arrive_times(CONSUMER_WARPS, empty_barrier(peer_address(smem, rank), lent.slot));
            ++lent.slot, lent.parity ^= 1;
        }
#pragma unroll 1
        for (u32 round = LENT_ROUNDS; round < ROUNDS; ++round, buffers.advance()) {
            barrier_wait(buffers.full(), buffers.parity);
            fence_async_proxy();
#pragma unroll
            for (u32 group = 0; group < WARPGROUPS; ++group)
                send(p, map, place_of_round(tile, group, round), depth, buffers.buffer(group));
            tma_commit();
            tma_wait_for_reads<LAG>();
            if (!LAG || unreleased) barrier_arrive(LAG ? unreleased : buffers.empty());
            unreleased = buffers.empty();
        }
        if (LAG && !DEFER_STORES) tma_wait_for_reads<0>(), barrier_arrive(unreleased), unreleased = 0;
    }
    tma_wait_for_reads<0>();  // shared memory must outlive the stores that read it
}

// A warpgroup's finished tile, on its way out. With DEFER_STORES it waits in registers, and leaves a round at a time
// between the multiplies of the next tile. Without, it leaves at once.
struct TileWriter {
    const Params& p;
    const Output out;
    const u32 warpgroup;
    StorePipeline buffers;
    // ptxas would work this out afresh for each round.
    const u32 first_line = kept(first_matrix_line(p.a_is_inner));
    Pairs held;
    TileCoord coord;
    u32 next_round = ROUNDS;

    INLINE void take(const Accumulators& acc, TileCoord tile, TableSlot& slot) {
        if constexpr (DEFER_STORES) store_pending();
        finish_tile(p, out.epilogue, slot, acc, tile, warpgroup, held);
        coord = tile;
        next_round = 0;
    }

    INLINE void store_unless_deferred(Pipeline& pipeline) {
        if constexpr (!BUFFERED) store_directly(p, out, held, coord, warpgroup);
        else if constexpr (DEFER_STORES) return;
        else if (!is_aligned(p)) store_pending();
        else if (p.a_is_inner) store_promptly<true>(pipeline);
        else store_promptly<false>(pipeline);
    }

    // The tensor cores are idle meanwhile, so the rounds are spelled out.
    template <bool A_IS_INNER> INLINE void store_promptly(Pipeline& pipeline) {
        if constexpr (LENT_ROUNDS > 0) {
            wait_for_lent_stage();
            pipeline.wait_until_full();
            fill<A_IS_INNER, 0, LENT_ROUNDS>(lent_buffer(pipeline, warpgroup, 0) + first_line,
                                             WARPGROUPS * BUFFER_BYTES, [](u32) { return true; });
            hand_over(buffers.lent_full());
            pipeline.advance();
        }
        store_rounds_from<A_IS_INNER, LENT_ROUNDS>();
    }

    template <bool A_IS_INNER, u32 FIRST> INLINE void store_rounds_from() {
        if constexpr (FIRST < ROUNDS) {
            barrier_wait(buffers.empty(), buffers.parity ^ 1);
            fill<A_IS_INNER, FIRST, FIRST + 1>(buffers.buffer(warpgroup) + first_line, 0, [](u32) { return true; });
            hand_over(buffers.full());
            buffers.advance();
            store_rounds_from<A_IS_INNER, FIRST + 1>();
        }
    }

    // The store warp has sent the last tile's lent stage by the time it frees a buffer. When k is short, nothing else
    // keeps a warpgroup from arriving twice in one phase, or the last tile from overwriting that stage.
    INLINE void wait_for_lent_stage() const {
        if (LENT_ROUNDS > 0 && is_aligned(p)) barrier_wait(buffers.empty(), buffers.parity ^ 1);
    }

    INLINE void hand_over(u32 barrier) const {
        sync_warp();
        if (elect_one()) barrier_arrive(barrier);
    }

    INLINE bool pending() const { return next_round < ROUNDS; }

    INLINE void store_round() {
        const u32 buffer = buffers.buffer(warpgroup);
        if (is_aligned(p)) barrier_wait(buffers.empty(), buffers.parity ^ 1);
        else sync_warpgroup();
        // Registers can be indexed only by constants, so every round is spelled out. Skipping one by a branch would
        // take longer than passing over its instructions.
        const auto is_next = [&](u32 round) { return round == next_round; };
        if (p.a_is_inner) fill<true>(buffer + first_line, 0, is_next);
        else fill<false>(buffer + first_line, 0, is_next);
        if (is_aligned(p)) {
            hand_over(buffers.full());
        } else {
            sync_warpgroup();
            copy_out(buffer, next_round);
        }
        buffers.advance();
        ++next_round;
    }

    INLINE void store_between_steps() {
        if constexpr (DEFER_STORES)
            if (pending()) store_round();
    }

    INLINE void store_pending() {
#pragma unroll 1
        while (pending()) store_round();
    }

    INLINE void sync_warpgroup() const { sync_threads(2 + warpgroup, 128); }

    // Writes each round that is `chosen` to a buffer, `pitch` bytes past the last round's.
    // A step across lines keeps the swizzle as it is; a step along a line passes through its exclusive or.
    template <bool A_IS_INNER, u32 FIRST = 0, u32 END = ROUNDS, typename Chosen>
    INLINE void fill(u32 line, u32 pitch, Chosen chosen) const {
#pragma unroll
        for (u32 pair = FIRST * ROUND / 4; pair < END * ROUND / 4; pair += MATRICES) {
            const u32 round = pair * 4 / ROUND, column = pair * 4 % ROUND;
            u32 words[MATRICES];
#pragma unroll
            for (u32 i = 0; i < MATRICES; ++i) words[i] = held[pair + i];
            const u32 to = (A_IS_INNER ? line + column * SLAB_ROWS * 2 : line ^ column * 2) + round * pitch;
            store_matrices_if<MATRICES, A_IS_INNER>(chosen(round), to, words);
        }
    }

    // For an output whose address or strides TMA cannot take. A thread keeps its place along a line.
    INLINE void copy_out(u32 buffer, u32 round) const {
        constexpr u32 EACH = SLAB_ROWS * ROUND / 128, AT_ONCE = EACH < 8 ? EACH : 8;
        const auto [a, b] = place_of_round(coord, warpgroup, round);
        const u32 line = p.a_is_inner ? SLAB_ROWS : ROUND, step = p.a_is_inner ? 128 / SLAB_ROWS : 128 / ROUND;
        const u32 thread = threadIdx.x % 128, inner = (p.a_is_inner ? a : b) + (thread & (line - 1));
        const u32 outer = p.a_is_inner ? b + thread / SLAB_ROWS : a + thread / ROUND;
        int lines_left = inner < p.size_inner ? outer_end(p, coord) - outer : 0;
        OutputElement* to = out.at(p, coord.batch, inner, outer);
#pragma unroll 1
        for (u32 first = 0; first < EACH; first += AT_ONCE) {
            u16 elements[AT_ONCE];
#pragma unroll
            for (u32 i = 0; i < AT_ONCE; ++i)
                elements[i] = load_shared_u16(buffer + first * 256 + swizzled(line, thread + 128 * i, 0));
#pragma unroll
            for (u32 i = 0; i < AT_ONCE; ++i, lines_left -= step, to += step * p.stride_outer)
                store_global_if(lines_left > 0, to, elements[i]);
        }
    }
};
