// The Hopper product, dense or 2:4 sparse: out(a, b) = the sum over k of A[a, k] * B[b, k].
//
// A and B are wgmma's operands; the host decides which is the weight. One producer thread streams both through a ring
// of stages with TMA, and each consumer warpgroup multiplies SLABS slabs of 64 rows of A by the whole tile of B.
// The constants in capitals, `wgmma` and `pack` come from source.py.

#include "hopper/schedule.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/epilogue.cuh"

// ---- Producer

// Compressed A is a run of 512-byte rows for each block of k, so any run of slabs is one box.
INLINE u32 compressed_row(u32 a) { return a / SLAB_ROWS * (SLAB_BYTES / 512); }

// Earlier kernels may still be writing the weights, so they cannot be loaded yet. They can be drawn into L2, which
// stays coherent, and that keeps DRAM busy across the gap between two kernels.
INLINE void prefetch_weights(const Params& p, const TensorMap& map_a, const TensorMap& map_b, Corner corner, Steps steps) {
    const u64 policy = cache_policy(p.stream_weights);
    const u32 end = min(steps.end * BLOCKS, steps.begin * BLOCKS + p.prefetch_blocks);
#pragma unroll 1
    for (u32 block = steps.begin * BLOCKS; block < end; ++block) {
        if constexpr (SPARSE) tma_prefetch(map_a, 0, compressed_row(corner.a), block, policy);
        else if (p.weights_on_a) tma_prefetch(map_a, block * BLOCK_K, corner.a, policy);
        else tma_prefetch(map_b, block * BLOCK_K, corner.b, policy);
    }
}

INLINE void produce(const Params& p, const TensorMap& map_a, const TensorMap& map_b, u32 smem) {
    const u64 policy_a = cache_policy(p.stream_weights && p.weights_on_a);
    const u64 policy_b = cache_policy(p.stream_weights && !p.weights_on_a);
    const bool share_a = p.share == SHARE_A, share_b = p.share == SHARE_B;
    const Steps steps = own_steps(p);
    Ring ring(smem, p.stages);
    u32 turn = cluster_rank();  // a pair takes turns to load the operand that it shares

    u32 unit = cluster_index();
    Corner corner = corner_of(p, unit);
    prefetch_weights(p, map_a, map_b, corner, steps);
    wait_for_earlier_kernels();
    if (p.early) let_next_kernel_start();
    while (true) {
#pragma unroll 1
        for (u32 step = steps.begin; step < steps.end; ++step, ++turn, ring.advance()) {
            ring.begin_filling();
#pragma unroll
            for (u32 i = 0; i < BLOCKS; ++i) {
                const u32 block = step * BLOCKS + i, to = ring.stage() + i * BLOCK_BYTES;
                if (!share_a || turn % 2) {
                    if constexpr (SPARSE)
                        tma_load(to + A_OFFSET, ring.full(), share_a, map_a, 0, compressed_row(corner.a), block, policy_a);
                    else
                        tma_load(to + A_OFFSET, ring.full(), share_a, map_a, block * BLOCK_K, corner.a, policy_a);
                }
                if (!share_b || turn % 2) tma_load(to, ring.full(), share_b, map_b, block * BLOCK_K, corner.b, policy_b);
            }
        }
        unit += cluster_count();
        if (unit >= p.units) break;
        corner = corner_of(p, unit);
    }
    let_next_kernel_start();
    // The peer signals this CTA's barriers to the last, and they must still exist.
    if (p.share != SHARE_NONE) ring.wait_until_drained();
}

// ---- Consumers

// Starts the multiplies of one stage, as one group.
INLINE void multiply_stage(Accumulators& acc, u32 stage, u32 warpgroup, bool accumulate) {
    const u32 slabs = stage + A_OFFSET + warpgroup * SLABS * SLAB_BYTES;
    u32 metadata[BLOCKS][SLABS] = {};
    if constexpr (SPARSE) {
#pragma unroll
        for (u32 block = 0; block < BLOCKS; ++block)
#pragma unroll
            for (u32 slab = 0; slab < SLABS; ++slab) {
                const u32 words = slabs + block * BLOCK_BYTES + slab * SLAB_BYTES + METADATA_OFFSET;
                // Past the matrix's edge TMA fills in zeros, which are not legal metadata. 0x44444444 is the least
                // word that is.
                metadata[block][slab] = max(load_shared_u32(words + threadIdx.x % 128 * 4), 0x44444444u);
            }
    }
    // In a cluster, the high bits of an address name the CTA.
    const u32 a16 = slabs % (1 << 18) / 16, b16 = stage % (1 << 18) / 16;
    constexpr u32 PARTS = SPARSE ? 2 : 4;  // instructions for a block of k; each takes 32 bytes of a row of A
    wgmma_fence();
#pragma unroll
    for (u32 block = 0; block < BLOCKS; ++block)
#pragma unroll
        for (u32 part = 0; part < PARTS; ++part)
#pragma unroll
            for (u32 slab = 0; slab < SLABS; ++slab) {
                const u64 a = matrix_descriptor<32 * PARTS>(a16 + (block * BLOCK_BYTES + slab * SLAB_BYTES + part * 32) / 16);
                const u64 b = matrix_descriptor<128>(b16 + (block * BLOCK_BYTES + part * 128 / PARTS) / 16);
                const bool add = accumulate || block || part;
                if (part % 2) wgmma<1>(acc[slab], a, b, metadata[block][slab], add);
                else wgmma<0>(acc[slab], a, b, metadata[block][slab], add);
            }
    wgmma_commit();
}

INLINE void multiply_tile(Accumulators& acc, Ring& ring, const Releaser& releaser, Steps steps, u32 warpgroup) {
    // A group in flight may still read its metadata registers, and ptxas would reuse them. So a sparse kernel lets
    // each group finish, and the other warpgroups keep the tensor cores busy meanwhile.
    static_assert(!(SPARSE && OVERLAP_STAGES));
    u32 step = steps.begin, previous = 0;
#pragma unroll 1
    do {
        ring.wait_until_full();
        multiply_stage(acc, ring.stage(), warpgroup, step != steps.begin);
        wgmma_wait<OVERLAP_STAGES>();
        if constexpr (OVERLAP_STAGES) releaser.release(previous, step != steps.begin);
        else releaser.release(ring.slot, true);
        previous = ring.slot;
        ring.advance();
    } while (++step < steps.end);
    if constexpr (OVERLAP_STAGES) {
        wgmma_wait<0>();
        releaser.release(previous, true);
    }
#pragma unroll
    for (u32 slab = 0; slab < SLABS; ++slab)
#pragma unroll
        for (u32 i = 0; i < TILE_B / 2; ++i) pin(acc[slab][i]);
}

INLINE void consume(const Params& p, const Output& out, u32 smem, u32 warpgroup) {
    const Steps steps = own_steps(p);
    const Releaser releaser(smem, p.share != SHARE_NONE);
    Ring ring(smem, p.stages);
    u32 buffer = 0;
    wait_for_earlier_kernels();
    for (u32 unit = cluster_index(); unit < p.units; unit += cluster_count()) {
        const Corner corner = corner_of(p, unit);
        Accumulators acc;
        multiply_tile(acc, ring, releaser, steps, warpgroup);
        if (p.split > 1) {
            reduce_tile(p, out, acc, corner, smem, warpgroup);
            return;  // the partial sums overwrite the ring, so such a cluster is given one tile
        }
        store_tile(p, out, acc, corner, smem, warpgroup, buffer);
    }
    tma_wait_for_reads<0>();  // shared memory must outlive the stores that read it
}

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    ENTRY(const __grid_constant__ TensorMap map_a, const __grid_constant__ TensorMap map_b,
          const __grid_constant__ TensorMap map_out, u16* elements, const __grid_constant__ Params p) {
    extern __shared__ __align__(1024) unsigned char shared[];
    const u32 smem = shared_address(shared);
    const u32 warp = warp_uniform(threadIdx.x / 32);

    if (warp == CONSUMER_WARPS && elect_one()) {
        prefetch_map(map_a);
        prefetch_map(map_b);
        if (p.out_aligned) prefetch_map(map_out);
    }
    if (warp == 0) Ring::initialise(smem, p.stages, p.share != SHARE_NONE);
    if (p.share != SHARE_NONE) sync_cluster_shared();
    __syncthreads();

    if (warp >= CONSUMER_WARPS) {
        if constexpr (CONSUMER_REGISTERS != 0) shrink_registers<PRODUCER_REGISTERS>();
        if (warp == CONSUMER_WARPS && elect_one()) produce(p, map_a, map_b, smem);
    } else {
        if constexpr (CONSUMER_REGISTERS != 0) grow_registers<CONSUMER_REGISTERS>();
        consume(p, Output{map_out, elements}, smem, warp / 4);
    }
}
