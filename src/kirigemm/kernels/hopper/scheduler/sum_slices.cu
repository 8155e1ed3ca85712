// The workspace scheduler's second kernel adds up each tile's slices in a fixed order, and applies the epilogue.
//
// A tile has a row of CTAs. Each quad has 2^lanes_log2 lanes, which take its slices in turn. Neighbouring threads take
// neighbouring quads, since the kernels before and after leave L1 room for few lines in flight.

extern "C" __global__ void __launch_bounds__(SUMMING_THREADS, 3)
    ENTRY(const Sum* workspace, OutputElement* elements, const __grid_constant__ Params p EPILOGUE_PARAMETERS) {
    constexpr u32 AT_ONCE = 9;  // so that sixteen lanes take a slice from each of 132 SMs in one round
    struct alignas(16) Four {
        Sum sums[4];
    };
    let_next_kernel_start();
    const u32 tile = blockIdx.y * p.unit_tiles + blockIdx.z;
    const TileCoord coord = coord_of(p, p.whole_units + blockIdx.y, blockIdx.z);
    const u32 lanes = 1 << p.lanes_log2, quads = SUMMING_THREADS >> p.lanes_log2;  // of this CTA
    const u32 lane = (threadIdx.x << p.lanes_log2) / SUMMING_THREADS;
    const u32 quad = blockIdx.x * quads + threadIdx.x - lane * quads;
    const u32 across = p.a_is_inner ? quad / (TILE_A / 4) : quad / (TILE_B / 4);
    const u32 along = 4 * quad - across * (p.a_is_inner ? TILE_A : TILE_B);
    const u32 inner = p.a_is_inner ? coord.a : coord.b, outer = p.a_is_inner ? coord.b : coord.a;
    const bool is_inside = 4 * quad < TILE_A * TILE_B && outer + across < p.size_outer && inner + along < p.size_inner;
    const Four* const first = reinterpret_cast<const Four*>(workspace + tile * (TILE_A * TILE_B)) + quad;
    const u32 slice_quads = p.sliced_units * p.unit_tiles * (TILE_A * TILE_B / 4);
    const Epilogue epilogue = EPILOGUE;
    auto& tables = *reinterpret_cast<Tables<TILE_A, TILE_B>*>(shared + sizeof(Four) * SUMMING_THREADS);
    wait_for_earlier_kernels();

    Sum sums[4] = {};
#pragma unroll 1
    for (u32 slice = lane; is_inside && slice < p.slices; slice += AT_ONCE * lanes) {
        Four loaded[AT_ONCE] = {};
#pragma unroll
        for (u32 i = 0; i < AT_ONCE; ++i)
            if (slice + i * lanes < p.slices) loaded[i] = first[(slice + i * lanes) * slice_quads];
#pragma unroll
        for (u32 i = 0; i < 4 * AT_ONCE; ++i) sums[i % 4] += loaded[i / 4].sums[i % 4];
    }
    const u32 partial = shared_address(shared) + sizeof(Four) * threadIdx.x;
    if (lane > 0) store_shared(partial, sums[0], sums[1]), store_shared(partial + 8, sums[2], sums[3]);
    if constexpr (TABLES > 0)
        tables.fill<SUMMING_THREADS>(epilogue, threadIdx.x, p.batches, coord.batch, coord.a, coord.b);
    if (TABLES > 0 || lanes > 1) __syncthreads();
    if (!is_inside || lane > 0) return;
#pragma unroll 4
    for (u32 other = 1; other < lanes; ++other) {
        u32 words[4];
        load_shared(words, partial + sizeof(Four) * other * quads);
#pragma unroll
        for (u32 i = 0; i < 4; ++i) sums[i] += __builtin_bit_cast(Sum, words[i]);
    }
    OutputElement* const start = elements + batch_offset(p.batches, p.out_batches, coord.batch);
    const QuadWriter writer{p, epilogue, tables, coord, epilogue.c_matrix(p.batches, coord.batch),
                            start + inner * p.stride_inner + outer * p.stride_outer};
    writer.store(along, across, sums);
}
