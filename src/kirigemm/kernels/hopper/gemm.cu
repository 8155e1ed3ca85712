// The Hopper product, dense or 2:4 sparse: out(a, b) = the sum over k of A[a, k] * B[b, k].
//
// A and B are wgmma's operands; the host decides which is the weight. Two producer threads, one for each, stream them
// through a ring of stages with TMA. Each consumer warpgroup multiplies SLABS slabs of 64 rows of A by the tile of B.
// A stage holds BLOCKS blocks of k from B, then as many from A.
// The constants in capitals, `Params`, `wgmma` and `pack` come from source.py.

#include "hopper/schedule.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/store.cuh"
#include "hopper/reduce.cuh"

// ---- Producers

// A box is one block of k. A dense operand is k by rows; a compressed one is a run of plain rows for each block.
INLINE Coordinates box_at(bool is_a, Corner corner, u32 block) {
    if (SPARSE && is_a) return {0, corner.a / SLAB_ROWS * COMPRESSED_ROWS_PER_SLAB, block};
    return {block * BLOCK_K, is_a ? corner.a : corner.b, 0};
}

INLINE void produce(const Params& p, const TensorMap& map, bool is_a, u32 smem) {
    const bool is_weight = is_a == bool(p.weights_on_a), shared = p.share == (is_a ? SHARE_A : SHARE_B);
    const u64 policy = is_weight && p.stream_weights ? EVICT_FIRST : DEFAULT_POLICY;
    const u32 box_bytes = is_a ? p.box_bytes_a : p.box_bytes_b;
    const Steps steps = own_steps(p);
    Ring ring(smem, p.stages);
    u32 turn = cluster_rank();  // a pair takes turns to load the operand that it shares
    u32 unit = cluster_index();
    Corner corner = corner_of(p, unit);

    // Earlier kernels may still be writing the weights, so they cannot be loaded yet. They can be drawn into L2,
    // which stays coherent, and that keeps DRAM busy across the gap between two kernels.
    const u32 prefetch_end = is_weight ? steps.begin * BLOCKS + p.prefetch_blocks : 0;
#pragma unroll 1
    for (u32 block = steps.begin * BLOCKS; block < prefetch_end; ++block)
        tma_prefetch(map, box_at(is_a, corner, block), policy);
    wait_for_earlier_kernels();

    while (true) {
#pragma unroll 1
        for (u32 step = steps.begin; step < steps.end; ++step, ++turn, ring.advance()) {
            const u32 blocks = blocks_in_step(p, step);
            ring.begin_filling(blocks * box_bytes);
            if (shared && turn % 2) continue;
#pragma unroll
            for (u32 i = 0; i < BLOCKS; ++i) {
                const u32 to = ring.stage() + (is_a ? BLOCKS * B_BYTES + i * A_BYTES : i * B_BYTES);
                if (i < blocks) tma_load(to, ring.full(), shared, map, box_at(is_a, corner, step * BLOCKS + i), policy);
            }
        }
        unit += cluster_count();
        if (unit >= p.units) break;
        corner = corner_of(p, unit);
    }
    // Any sooner, and the next kernel's CTAs would crowd onto whichever SMs this one leaves idle.
    let_next_kernel_start();
    // The peer signals this CTA's barriers to the last, and they must still exist.
    if (shared) ring.wait_until_drained();
}

// ---- Consumers

using Metadata = u32[BLOCKS][SLABS];

// A multiply in flight may still read its metadata register, yet ptxas takes that to be free once it is issued.
// A store that never happens, placed after the wait, keeps the register occupied until then.
INLINE void hold_until_here(const Metadata& metadata, const Ring& ring) {
#pragma unroll
    for (u32 i = 0; i < BLOCKS * SLABS; ++i)
        store_shared_if(ring.stages == 0, ring.smem, metadata[i / SLABS][i % SLABS]);
}

INLINE void load_metadata(Metadata& metadata, u32 slabs) {
#pragma unroll
    for (u32 i = 0; i < BLOCKS * SLABS; ++i) {
        const u32 words = slabs + i / SLABS * A_BYTES + i % SLABS * SLAB_BYTES + METADATA_OFFSET;
        // Below a matrix with fewer rows than the tile, TMA fills in zeros, which are not legal metadata.
        // 0x44444444 is the least word that is.
        metadata[i / SLABS][i % SLABS] = max(load_shared_u32(words + threadIdx.x % 128 * 4), 0x44444444u);
    }
}

// Starts the multiplies of a stage's first COUNT blocks, as one group. `slabs` is this warpgroup's part of A.
template <u32 COUNT>
INLINE void multiply_stage(Accumulators& acc, const Metadata& metadata, u32 stage, u32 slabs, bool accumulate) {
    // In a cluster, the high bits of an address name the CTA.
    const u32 a16 = slabs % (1 << 18) / 16, b16 = stage % (1 << 18) / 16;
    constexpr u32 PARTS = SPARSE ? 2 : 4;  // instructions for a block of k; each takes 32 bytes of a row of A
    wgmma_fence();
#pragma unroll
    for (u32 block = 0; block < COUNT; ++block)
#pragma unroll
        for (u32 part = 0; part < PARTS; ++part)
#pragma unroll
            for (u32 slab = 0; slab < SLABS; ++slab) {
                const u64 a =
                    matrix_descriptor<32 * PARTS>(a16 + (block * A_BYTES + slab * SLAB_BYTES + part * 32) / 16);
                const u64 b = matrix_descriptor<128>(b16 + (block * B_BYTES + part * 128 / PARTS) / 16);
                const bool add = accumulate || block || part;
                if (part % 2) wgmma<1>(acc[slab], a, b, metadata[block][slab], add);
                else wgmma<0>(acc[slab], a, b, metadata[block][slab], add);
            }
    wgmma_commit();
}

// A dense kernel keeps one group in flight while it starts the next. A sparse one lets each finish, which frees the
// stage and the metadata registers sooner; its warpgroups cover each other's gaps.
INLINE void multiply_tile(Accumulators& acc, Ring& ring, const Releaser& releaser, Steps steps, TileWriter& writer) {
    u32 step = steps.begin, previous = 0;
#pragma unroll 1
    do {
        ring.wait_until_full();
        const u32 slabs = ring.stage() + BLOCKS * B_BYTES + writer.warpgroup * SLABS * SLAB_BYTES;
        Metadata metadata = {};
        if constexpr (SPARSE) load_metadata(metadata, slabs);
        if (blocks_in_step(writer.p, step) == BLOCKS)
            multiply_stage<BLOCKS>(acc, metadata, ring.stage(), slabs, step != steps.begin);
        else multiply_stage<1>(acc, metadata, ring.stage(), slabs, step != steps.begin);
        if constexpr (!SPARSE) {
            wgmma_wait<1>();
            releaser.release(previous, step != steps.begin);
        }
        if (DEFER_STORES && writer.pending()) writer.store_round(acc);
        if constexpr (SPARSE) {
            wgmma_wait<0>();
            releaser.release(ring.slot, true);
            hold_until_here(metadata, ring);
        }
        previous = ring.slot;
        ring.advance();
    } while (++step < steps.end);
    if constexpr (!SPARSE) {
        wgmma_wait<0>();
        releaser.release(previous, true);
    }
#pragma unroll
    for (u32 i = 0; i < ACCUMULATORS; ++i) pin(accumulator(acc, i));
}

INLINE void consume(const Params& p, const Output& out, u32 smem, u32 warpgroup) {
    const Steps steps = own_steps(p);
    const Releaser releaser(smem, p.share != SHARE_NONE);
    Ring ring(smem, p.stages);
    TileWriter writer{p, out, smem, warpgroup};
    wait_for_earlier_kernels();
#pragma unroll 1
    for (u32 unit = cluster_index(); unit < p.units; unit += cluster_count()) {
        const Corner corner = corner_of(p, unit);
        Accumulators acc;
        multiply_tile(acc, ring, releaser, steps, writer);
        // The partial sums overwrite the ring, so such a cluster is given one tile.
        if (p.split > 1) return reduce_tile(p, out, acc, corner, smem, warpgroup);
        if constexpr (DEFER_STORES) writer.store_pending(acc);
        writer.take(acc, corner);
        if (unit + cluster_count() >= p.units) return writer.store_last_tile(acc);
        if constexpr (!DEFER_STORES) writer.store_pending(acc);
    }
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
        const bool is_a = warp == CONSUMER_WARPS;
        if (warp < CONSUMER_WARPS + 2 && elect_one()) produce(p, is_a ? map_a : map_b, is_a, smem);
    } else {
        if constexpr (CONSUMER_REGISTERS != 0) grow_registers<CONSUMER_REGISTERS>();
        consume(p, Output{map_out, elements}, smem, warp / 4);
    }
}
