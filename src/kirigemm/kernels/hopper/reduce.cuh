// Split-K. Each CTA lays its partial tile out in its own shared memory, then sums a share of the tile over the
// cluster, in rank order. Nothing passes through global memory, and the result is the same on every run.

template <bool A_IS_INNER> INLINE void write_partial(u32 partial, const Accumulators& acc, u32 warpgroup) {
    constexpr u32 PITCH = A_IS_INNER ? PARTIAL_PITCH_A : PARTIAL_PITCH_B;
    const u32 first_a = warpgroup * SLABS * SLAB_ROWS + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    const u32 first_b = threadIdx.x % 4 * 2;
    const u32 first = partial + 4 * (A_IS_INNER ? first_b * PITCH + first_a : first_a * PITCH + first_b);
#pragma unroll
    for (u32 slab = 0; slab < SLABS; ++slab)
#pragma unroll
        for (u32 i = 0; i < TILE_B / 2; i += 2) {
            const u32 a = slab * SLAB_ROWS + i / 2 % 2 * 8, b = i / 4 * 8;
            if constexpr (A_IS_INNER) {
                store_shared(first + 4 * (b * PITCH + a), acc[slab][i]);
                store_shared(first + 4 * ((b + 1) * PITCH + a), acc[slab][i + 1]);
            } else {
                store_shared(first + 4 * (a * PITCH + b), acc[slab][i], acc[slab][i + 1]);
            }
        }
}

INLINE void store_quad(const Params& p, const Output& out, u32 inner, u32 outer, const float (&sum)[4]) {
    const u64 quad = pack(sum[0], sum[1]) | u64(pack(sum[2], sum[3])) << 32;
    if (p.out_aligned) {
        if (inner < p.size_inner) *reinterpret_cast<u64*>(out.elements + inner + outer * p.stride_outer) = quad;
    } else {
#pragma unroll 1
        for (u32 i = 0; i < 4 && inner + i < p.size_inner; ++i) *element_at(p, out, inner + i, outer) = quad >> 16 * i;
    }
}

// A quad is four neighbours on a line. Remote loads are slow, so each thread keeps QUADS x RANKS of them in flight.
template <u32 QUADS, u32 RANKS>
INLINE void sum_partials(const Params& p, const Output& out, u32 partial, Corner corner) {
    const u32 per_line = (p.a_is_inner ? TILE_A : TILE_B) / 4, pitch = p.a_is_inner ? PARTIAL_PITCH_A : PARTIAL_PITCH_B;
    const u32 inner = p.a_is_inner ? corner.a : corner.b, outer = p.a_is_inner ? corner.b : corner.a;
    const u32 quads = min(p.a_is_inner ? TILE_B : TILE_A, p.size_outer - outer) * per_line;
    const u32 share = (quads + 8 * p.split - 1) / (8 * p.split) * 8;
    const u32 end = min(quads, share * (cluster_rank() + 1));
#pragma unroll 1
    for (u32 first = share * cluster_rank() + threadIdx.x; first < end; first += QUADS * CONSUMER_THREADS) {
        u32 across[QUADS], along[QUADS];
#pragma unroll
        for (u32 i = 0; i < QUADS; ++i) {
            const u32 quad = first + i * CONSUMER_THREADS;
            across[i] = p.a_is_inner ? quad / (TILE_A / 4) : quad / (TILE_B / 4);
            along[i] = 4 * (quad - across[i] * per_line);
        }
        float sums[QUADS][4] = {};
#pragma unroll 1
        for (u32 rank = 0; rank < p.split; rank += RANKS) {
            float parts[QUADS][RANKS][4] = {};
#pragma unroll
            for (u32 i = 0; i < QUADS; ++i)
#pragma unroll
                for (u32 r = 0; r < RANKS; ++r)
                    if (rank + r < p.split && first + i * CONSUMER_THREADS < end)
                        load_peer(parts[i][r], peer_address(partial + 4 * (across[i] * pitch + along[i]), rank + r));
#pragma unroll
            for (u32 i = 0; i < QUADS; ++i)
#pragma unroll
                for (u32 j = 0; j < RANKS * 4; ++j) sums[i][j % 4] += parts[i][j / 4][j % 4];
        }
#pragma unroll
        for (u32 i = 0; i < QUADS; ++i)
            if (first + i * CONSUMER_THREADS < end) store_quad(p, out, inner + along[i], outer + across[i], sums[i]);
    }
}

INLINE void reduce_tile(const Params& p, const Output& out, const Accumulators& acc, Corner corner, u32 smem,
                        u32 warpgroup) {
    const u32 partial = smem + STAGING_OFFSET;
    sync_threads(1, CONSUMER_THREADS);  // every warp has finished with the ring
    if (p.a_is_inner) write_partial<true>(partial, acc, warpgroup);
    else write_partial<false>(partial, acc, warpgroup);
    sync_cluster_shared();
    if (p.split == 2) sum_partials<4, 2>(p, out, partial, corner);
    else sum_partials<2, 4>(p, out, partial, corner);
    sync_cluster();  // no CTA may leave while another still reads from it
}
