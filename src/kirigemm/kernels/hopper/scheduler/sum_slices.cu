// The workspace scheduler's second kernel adds up each tile's slices in a fixed order, and applies the epilogue.
//
// A tile has a row of CTAs. Each quad has 2^lanes_log2 neighbouring lanes, which take its slices in turn.

extern "C" __global__ void __launch_bounds__(SUMMING_THREADS, 3)
    ENTRY(const Sum* workspace, OutputElement* elements, const __grid_constant__ Params p EPILOGUE_PARAMETERS) {
    constexpr u32 AT_ONCE = 9;  // so that sixteen lanes take a slice from each of 132 SMs in one round
    struct alignas(16) Four {
        Sum sums[4];
    };
    let_next_kernel_start();
    const u32 tile = blockIdx.y * p.unit_tiles + blockIdx.z;
    const TileCoord coord = coord_of(p, p.whole_units + blockIdx.y, blockIdx.z);
    const u32 thread = blockIdx.x * SUMMING_THREADS + threadIdx.x, lanes = 1 << p.lanes_log2,
              quad = thread >> p.lanes_log2;
    const u32 across = p.a_is_inner ? quad / (TILE_A / 4) : quad / (TILE_B / 4);
    const u32 along = 4 * quad - across * (p.a_is_inner ? TILE_A : TILE_B);
    const u32 inner = p.a_is_inner ? coord.a : coord.b, outer = p.a_is_inner ? coord.b : coord.a;
    const bool is_inside = 4 * quad < TILE_A * TILE_B && outer + across < p.size_outer && inner + along < p.size_inner;
    const Four* const first = reinterpret_cast<const Four*>(workspace + tile * (TILE_A * TILE_B)) + quad;
    const u32 slice_quads = p.sliced_units * p.unit_tiles * (TILE_A * TILE_B / 4);
    const Epilogue epilogue = EPILOGUE;
    auto& tables = *reinterpret_cast<Tables<TILE_A, TILE_B>*>(shared);
    wait_for_earlier_kernels();

    Sum sums[4] = {};
#pragma unroll 1
    for (u32 slice = thread % lanes; is_inside && slice < p.slices; slice += AT_ONCE * lanes) {
        Four loaded[AT_ONCE] = {};
#pragma unroll
        for (u32 i = 0; i < AT_ONCE; ++i)
            if (slice + i * lanes < p.slices) loaded[i] = first[(slice + i * lanes) * slice_quads];
#pragma unroll
        for (u32 i = 0; i < 4 * AT_ONCE; ++i) sums[i % 4] += loaded[i / 4].sums[i % 4];
    }
#pragma unroll 1
    for (u32 distance = 1; distance < lanes; distance *= 2)
#pragma unroll
        for (u32 i = 0; i < 4; ++i) sums[i] += __shfl_xor_sync(~0u, sums[i], distance);
    if constexpr (TABLES > 0) {
        tables.fill<SUMMING_THREADS>(epilogue, threadIdx.x, p.batches, coord.batch, coord.a, coord.b);
        __syncthreads();
    }
    OutputElement* const start = elements + batch_offset(p.batches, p.out_batches, coord.batch);
    const QuadWriter writer{p, epilogue, tables, coord, epilogue.c_matrix(p.batches, coord.batch),
                            start + inner * p.stride_inner + outer * p.stride_outer};
    if (is_inside && thread % lanes == 0) writer.store(along, across, sums);
}
