// The Hopper product, dense or 2:4 sparse: out(a, b) = the sum over k of A[a, k] * B[b, k], through the epilogue.
//
// A and B are wgmma's operands; the host decides which is the weight. Two producer threads stream them through a ring
// of stages, and consumer warpgroups multiply them. A stage holds BLOCKS blocks of k from B, then as many from A.
// While a tile is multiplied, one more thread sends the last one to a 16-bit output, and if the epilogue has tables
// one more warp fills them.
// The constants in capitals, `Params` and `wgmma` come from source.py.

struct Maps {
    const TensorMap &a, &b, &metadata;
};

#include "hopper/schedule.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/load.cuh"
#include "hopper/finish.cuh"
#include "hopper/store.cuh"
#include "hopper/reduce.cuh"
#include "hopper/multiply.cuh"

INLINE void fill_tables(const Params& p, const Epilogue& epilogue, TableSlot& slot) {
    wait_for_earlier_kernels();
#pragma unroll 1
    for (u32 unit = cluster_index(); unit < p.units; unit += cluster_count()) slot.fill(p, epilogue, corner_of(p, unit));
}

INLINE void consume(const Params& p, const Output& out, TableSlot& slot, u32 smem, u32 warpgroup) {
    const Steps steps = own_steps(p);
    const Releaser releaser(smem, p.share != SHARE_NONE);
    Ring ring(smem, p.stages);
    const u32 first_word = Metadata::first_word(ring, warpgroup);
    TileWriter writer{p, out, warpgroup, {smem}};
    // Working a corner out between two tiles would leave the tensor cores idle, and the sender has its own.
    const bool needs_every_corner = !BUFFERED || ADDS_C || !is_aligned(p);
    const Corner last_corner = needs_every_corner ? Corner{} : corner_of(p, last_unit(p));
    wait_for_earlier_kernels();
#pragma unroll 1
    for (u32 unit = cluster_index(); unit < p.units; unit += cluster_count()) {
        const Corner corner = needs_every_corner ? corner_of(p, unit) : last_corner;
        Accumulators acc;
        if constexpr (PROMOTES) multiply_tile_promoting(acc, ring, releaser, steps, writer, first_word);
        else multiply_tile(acc, ring, releaser, steps, writer, first_word);
        // The partial sums overwrite the ring, so such a cluster is given one tile.
        if (p.split > 1) return reduce_tile(p, out, slot, acc, corner, smem, warpgroup);
        if constexpr (DEFER_STORES) writer.store_pending();
        writer.take(acc, corner, slot);
        if constexpr (BUFFERED) {
            if (unit + cluster_count() >= p.units) return writer.store_last_tile();
            if constexpr (!DEFER_STORES) writer.store_pending();
        } else {
            store_directly(p, out, writer.held, corner, warpgroup);
        }
    }
}

// A sparse TF32 kernel has a second map of A, which leaves the bits alone.
#if ROUNDS_TO_TF32 && SPARSE
#define METADATA_PARAMETER , const __grid_constant__ TensorMap map_metadata
#else
#define METADATA_PARAMETER
#define map_metadata map_a
#endif

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    ENTRY(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_b,
          const __grid_constant__ TensorMap map_out METADATA_PARAMETER, OutputElement* elements,
          const __grid_constant__ Params p EPILOGUE_PARAMETERS) {
    extern __shared__ __align__(1024) unsigned char shared[];
    const u32 smem = shared_address(shared);
    const u32 warp = warp_uniform(threadIdx.x / 32);
    const Epilogue epilogue = EPILOGUE;
    TableSlot slot{*reinterpret_cast<Tables<TILE_A, TILE_B>*>(shared + TABLES_OFFSET), smem};

    // Unless an earlier kernel is still running, the first load waits for all of this. So it is shared among warps.
    Corner first = {};
    if (warp >= CONSUMER_WARPS) {
        first = corner_of(p, cluster_index());
    } else if (warp < 4 && elect_one()) {
        if (warp == 0) {
            prefetch_map(map_a);
            prefetch_map(map_b);
            if (BUFFERED && is_aligned(p)) prefetch_map(map_out);
        }
        if (warp == 1) TableSlot::initialise(smem), BufferRing::initialise(smem);
        if (warp >= 2) Ring::initialise(smem, warp == 2, p.share != SHARE_NONE);
    }
    if (p.share != SHARE_NONE) sync_cluster_shared();
    __syncthreads();

    if (warp >= CONSUMER_WARPS) {
        if constexpr (CONSUMER_REGISTERS != 0) shrink_registers<PRODUCER_REGISTERS>();
        const Maps maps{map_a, map_b, map_metadata};
        if (TABLES && warp == SENDER_WARP + BUFFERED) fill_tables(p, epilogue, slot);
        else if (warp == CONSUMER_WARPS && elect_one()) produce<true>(p, maps, smem, first);
        else if (warp == CONSUMER_WARPS + 1 && elect_one()) produce<false>(p, maps, smem, first);
        else if (BUFFERED && warp == SENDER_WARP && is_aligned(p) && elect_one()) send_tiles(p, map_out, smem);
    } else {
        if constexpr (CONSUMER_REGISTERS != 0) grow_registers<CONSUMER_REGISTERS>();
        consume(p, Output{map_out, elements, epilogue}, slot, smem, warp / 4);
    }
}
