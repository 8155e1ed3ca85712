// The producers: a thread for each operand, which streams it into the ring through TMA.

// The third coordinate of an operand's map counts planes: matrices of a batch, and in a compressed one blocks of k.
struct Origin {
    u32 row, plane;
};

template <bool IS_A> INLINE Origin origin_of(const Params& p, Corner corner) {
    return {IS_A ? corner.a : corner.b, batch_offset(p.batches, IS_A ? p.a_planes : p.b_planes, corner.batch)};
}

// Calls `move(map, coordinates, offset in shared memory)` for each box of one block of k.
template <bool IS_A, typename Move>
INLINE void for_each_box(const Params& p, const Maps& maps, Origin origin, u32 block, Move move) {
    const TensorMap& map = IS_A ? maps.a : maps.b;
    if constexpr (IS_A && SPARSE) {
        // A compressed slab is a run of plain rows.
        const u32 row = origin.row / SLAB_ROWS * COMPRESSED_ROWS_PER_SLAB, plane = origin.plane + block;
        if constexpr (!ROUNDS_TO_TF32) move(map, {0, row, plane}, 0);
        // The map that rounds the values would spoil the metadata, which is the last row.
#pragma unroll
        for (u32 slab = 0; ROUNDS_TO_TF32 && slab < TILE_A / SLAB_ROWS; ++slab) {
            const u32 first = row + slab * COMPRESSED_ROWS_PER_SLAB, last = first + COMPRESSED_ROWS_PER_SLAB - 1;
            move(map, {0, first, plane}, slab * SLAB_BYTES);
            move(maps.metadata, {0, last, plane}, slab * SLAB_BYTES + METADATA_OFFSET);
        }
    } else if constexpr (IS_A ? A_TRANSPOSED : B_TRANSPOSED) {
        constexpr u32 LINE_BYTES = IS_A ? A_LINE_BYTES : B_LINE_BYTES, BOX_BYTES = BLOCK_K * LINE_BYTES;
#pragma unroll
        for (u32 box = 0; box < (IS_A ? A_BYTES : B_BYTES) / BOX_BYTES; ++box)
            if (box * BOX_BYTES < (IS_A ? p.block_bytes_a : p.block_bytes_b))
                move(map, {origin.row + box * LINE_BYTES / 2, block * BLOCK_K, origin.plane}, box * BOX_BYTES);
    } else {
        move(map, {block * BLOCK_K, origin.row, origin.plane}, 0);
    }
}

template <bool IS_A> INLINE void produce(const Params& p, const Maps& maps, u32 smem, Corner first) {
    const bool is_weight = IS_A == bool(p.weights_on_a), shared = p.share == (IS_A ? SHARE_A : SHARE_B);
    const u64 policy = is_weight && p.stream_weights ? EVICT_FIRST : DEFAULT_POLICY;
    const Steps steps = own_steps(p);
    Ring ring(smem, p.stages);
    u32 turn = cluster_rank();  // a pair takes turns to load the operand that it shares
    u32 unit = cluster_index();
    Origin origin = origin_of<IS_A>(p, first);

    // Earlier kernels may still be writing the weights, so they cannot be loaded yet. They can be drawn into L2,
    // which stays coherent, and that keeps DRAM busy across the gap between two kernels.
    const u32 prefetch_end = is_weight ? steps.begin * BLOCKS + p.prefetch_blocks : 0;
#pragma unroll 1
    for (u32 block = steps.begin * BLOCKS; block < prefetch_end; ++block)
        for_each_box<IS_A>(p, maps, origin, block,
                           [&](const TensorMap& map, Coordinates at, u32) { tma_prefetch(map, at, policy); });
    wait_for_earlier_kernels();

    while (true) {
#pragma unroll 1
        for (u32 step = steps.begin; step < steps.end; ++step, ++turn, ring.advance()) {
            const u32 blocks = blocks_in_step(p, step);
            ring.begin_filling(blocks * (IS_A ? p.block_bytes_a : p.block_bytes_b));
            if (shared && turn % 2) continue;
#pragma unroll
            for (u32 i = 0; i < BLOCKS; ++i) {
                const u32 to = ring.stage() + (IS_A ? BLOCKS * B_BYTES + i * A_BYTES : i * B_BYTES);
                const auto load = [&](const TensorMap& map, Coordinates at, u32 offset) {
                    tma_load(to + offset, ring.full(), shared, map, at, policy);
                };
                if (i < blocks) for_each_box<IS_A>(p, maps, origin, step * BLOCKS + i, load);
            }
        }
        unit += cluster_count();
        if (unit >= p.units) break;
        origin = origin_of<IS_A>(p, corner_of(p, unit));
    }
    // Any sooner, and the next kernel's CTAs would crowd onto whichever SMs this one leaves idle.
    let_next_kernel_start();
    // The peer signals this CTA's barriers to the last, and they must still exist.
    if (shared) ring.wait_until_drained();
}
