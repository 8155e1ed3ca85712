// From accumulators to the output.
//
// The output is seen as lines of elements: "inner" runs along a line and "outer" across lines. A_IS_INNER says which
// operand's rows run along a line. In a warp's 16 rows of a slab, lane 4g + q holds accumulator i at
// row g + 8 (i / 2 % 2) and column 8 (i / 4) + 2q + i % 2.

using Accumulators = float[SLABS][TILE_B / 2];

struct Output {
    const TensorMap& map;  // valid only if `out_aligned`
    u16* elements;
};

INLINE u16* element_at(const Params& p, const Output& out, u32 inner, u32 outer) {
    return out.elements + inner * p.stride_inner + outer * p.stride_outer;
}

// ---- Whole tiles leave in rounds of one slab by ROUND columns, through swizzled buffers that the warpgroup owns.

// Where TMA expects an element, in a box whose lines are LINE elements long and swizzled at that width.
template <u32 LINE> INLINE u32 swizzled(u32 inner, u32 outer) {
    const u32 offset = (outer * LINE + inner) * 2;
    return offset ^ (offset / 128 % (LINE / 8) * 16);
}

template <bool A_IS_INNER> INLINE void fill_buffer(u32 buffer, const float (&acc)[TILE_B / 2], u32 first_column) {
    constexpr u32 MATRICES = ROUND == 8 ? 2 : 4;
    const u32 matrix = threadIdx.x / 8 % MATRICES, line = threadIdx.x % 8;
    const u32 a = threadIdx.x % 128 / 32 * 16 + matrix % 2 * 8;
#pragma unroll
    for (u32 column = 0; column < ROUND; column += 4 * MATRICES) {
        u32 words[MATRICES];
#pragma unroll
        for (u32 i = 0; i < MATRICES; ++i) {
            const u32 first = (first_column + column) / 2 + 2 * i;
            words[i] = pack(acc[first], acc[first + 1]);
        }
        const u32 b = column + matrix / 2 * 8;
        store_matrices<A_IS_INNER>(buffer + (A_IS_INNER ? swizzled<SLAB_ROWS>(a, b + line) : swizzled<ROUND>(b, a + line)), words);
    }
}

// For an output whose address or strides TMA cannot take.
template <u32 LINE> INLINE void copy_buffer(const Params& p, const Output& out, u32 buffer, u32 inner, u32 outer) {
    const u32 along = threadIdx.x % LINE;
    if (inner + along >= p.size_inner) return;
#pragma unroll 1
    for (u32 line = threadIdx.x % 128 / LINE; line < SLAB_ROWS * ROUND / LINE && outer + line < p.size_outer; line += 128 / LINE)
        *element_at(p, out, inner + along, outer + line) = load_shared_u16(buffer + swizzled<LINE>(along, line));
}

// `next_buffer` carries over from tile to tile, as do the stores in flight.
template <bool A_IS_INNER>
INLINE void store_tile(const Params& p, const Output& out, const Accumulators& acc, Corner corner, u32 smem,
                       u32 warpgroup, u32& next_buffer) {
    const bool leader = threadIdx.x % 128 == 0;
#pragma unroll
    for (u32 slab = 0; slab < SLABS; ++slab)
#pragma unroll
        for (u32 column = 0; column < TILE_B; column += ROUND) {
            const u32 buffer = smem + STAGING_OFFSET + (warpgroup * BUFFERS + next_buffer) * BUFFER_BYTES;
            if (++next_buffer == BUFFERS) next_buffer = 0;
            if (leader) tma_wait_for_reads<BUFFERS - 1>();
            sync_threads(2 + warpgroup, 128);
            fill_buffer<A_IS_INNER>(buffer, acc[slab], column);
            fence_async_proxy();
            sync_threads(2 + warpgroup, 128);

            const u32 a = corner.a + (warpgroup * SLABS + slab) * SLAB_ROWS, b = corner.b + column;
            const u32 inner = A_IS_INNER ? a : b, outer = A_IS_INNER ? b : a;
            if (!p.out_aligned) copy_buffer<A_IS_INNER ? SLAB_ROWS : ROUND>(p, out, buffer, inner, outer);
            else if (leader) tma_store(out.map, inner, outer, buffer);
        }
}

// ---- Split-K. Each CTA lays its partial tile out in its own shared memory, then sums a share of the tile over the
// cluster, in rank order. Nothing passes through global memory, and the result is the same on every run.

template <bool A_IS_INNER> constexpr u32 PARTIAL_PITCH = A_IS_INNER ? PARTIAL_PITCH_A : PARTIAL_PITCH_B;

template <bool A_IS_INNER> INLINE void write_partial(u32 partial, const Accumulators& acc, u32 warpgroup) {
    constexpr u32 PITCH = PARTIAL_PITCH<A_IS_INNER>;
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
template <bool A_IS_INNER, u32 QUADS, u32 RANKS>
INLINE void sum_partials(const Params& p, const Output& out, u32 partial, Corner corner) {
    constexpr u32 PER_LINE = (A_IS_INNER ? TILE_A : TILE_B) / 4;
    const u32 inner = A_IS_INNER ? corner.a : corner.b, outer = A_IS_INNER ? corner.b : corner.a;
    const u32 quads = min(A_IS_INNER ? TILE_B : TILE_A, p.size_outer - outer) * PER_LINE;
    const u32 share = (quads + 8 * p.split - 1) / (8 * p.split) * 8;
    const u32 end = min(quads, share * (cluster_rank() + 1));
#pragma unroll 1
    for (u32 first = share * cluster_rank() + threadIdx.x; first < end; first += QUADS * CONSUMER_THREADS) {
        float sums[QUADS][4] = {};
#pragma unroll 1
        for (u32 rank = 0; rank < p.split; rank += RANKS) {
            float parts[RANKS][QUADS][4] = {};
#pragma unroll
            for (u32 i = 0; i < RANKS * QUADS; ++i) {
                const u32 from = rank + i % RANKS, quad = first + i / RANKS * CONSUMER_THREADS;
                const u32 address = partial + quad / PER_LINE * PARTIAL_PITCH<A_IS_INNER> * 4 + quad % PER_LINE * 16;
                if (from < p.split && quad < end) load_peer(parts[i % RANKS][i / RANKS], peer_address(address, from));
            }
#pragma unroll
            for (u32 i = 0; i < RANKS * QUADS * 4; ++i) sums[i / 4 % QUADS][i % 4] += parts[i / 4 / QUADS][i / 4 % QUADS][i % 4];
        }
#pragma unroll
        for (u32 i = 0; i < QUADS; ++i) {
            const u32 quad = first + i * CONSUMER_THREADS;
            if (quad < end) store_quad(p, out, inner + quad % PER_LINE * 4, outer + quad / PER_LINE, sums[i]);
        }
    }
}

template <bool A_IS_INNER>
INLINE void reduce_tile(const Params& p, const Output& out, const Accumulators& acc, Corner corner, u32 smem, u32 warpgroup) {
    const u32 partial = smem + STAGING_OFFSET;
    sync_threads(1, CONSUMER_THREADS);  // every warp has finished with the ring
    write_partial<A_IS_INNER>(partial, acc, warpgroup);
    sync_cluster_shared();
    if (p.split == 2) sum_partials<A_IS_INNER, 4, 2>(p, out, partial, corner);
    else sum_partials<A_IS_INNER, 2, 4>(p, out, partial, corner);
    sync_cluster();  // no CTA may leave while another still reads from it
}
