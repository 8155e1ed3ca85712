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

// An operand as TMA sees it. A dense one is k by rows, and a box is one block of k. A compressed one is a run of plain
// rows for each block of k, so a box can be a whole stage.
struct Operand {
    bool is_a;

    __device__ bool compressed() const { return SPARSE && is_a; }
    __device__ u32 blocks_per_box() const { return compressed() ? BLOCKS : 1; }
    __device__ u32 block_bytes() const { return is_a ? A_BYTES : B_BYTES; }

    __device__ u32 row(Corner corner) const {
        return compressed() ? corner.a / SLAB_ROWS * COMPRESSED_ROWS_PER_SLAB : is_a ? corner.a : corner.b;
    }

    __device__ Coordinates at(u32 row, u32 block) const {
        return compressed() ? Coordinates{0, row, block} : Coordinates{block * BLOCK_K, row, 0};
    }
};

INLINE void produce(const Params& p, const TensorMap& map, bool is_a, u32 smem) {
    const Operand operand{is_a};
    const bool is_weight = is_a == bool(p.weights_on_a), shared = p.share == (is_a ? SHARE_A : SHARE_B);
    const u64 policy = is_weight && p.stream_weights ? EVICT_FIRST : DEFAULT_POLICY;
    const Steps steps = own_steps(p);
    Ring ring(smem, p.stages);
    u32 turn = cluster_rank();  // a pair takes turns to load the operand that it shares
    u32 unit = cluster_index(), row = operand.row(corner_of(p, unit));

    // Earlier kernels may still be writing the weights, so they cannot be loaded yet. They can be drawn into L2,
    // which stays coherent, and that keeps DRAM busy across the gap between two kernels.
    const u32 prefetch_end = is_weight ? min(steps.end, steps.begin + p.prefetch_steps) * BLOCKS : 0;
#pragma unroll 1
    for (u32 block = steps.begin * BLOCKS; block < prefetch_end; block += operand.blocks_per_box())
        tma_prefetch(map, operand.at(row, block), policy);
    wait_for_earlier_kernels();

    while (true) {
#pragma unroll 1
        for (u32 step = steps.begin; step < steps.end; ++step, ++turn, ring.advance()) {
            ring.begin_filling(BLOCKS * operand.block_bytes());
            if (shared && turn % 2) continue;
            const u32 to = ring.stage() + (is_a ? BLOCKS * B_BYTES : 0);
#pragma unroll
            for (u32 i = 0; i < BLOCKS; ++i)
                if (i == 0 || !operand.compressed())
                    tma_load(to + i * operand.block_bytes(), ring.full(), shared, map, operand.at(row, step * BLOCKS + i), policy);
        }
        unit += cluster_count();
        if (unit >= p.units) break;
        row = operand.row(corner_of(p, unit));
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
    for (u32 i = 0; i < BLOCKS * SLABS; ++i) store_shared_if(ring.stages == 0, ring.smem, metadata[i / SLABS][i % SLABS]);
}

// Starts the multiplies of one stage, as one group.
INLINE void multiply_stage(Accumulators& acc, Metadata& metadata, u32 stage, u32 warpgroup, bool accumulate) {
    const u32 slabs = stage + BLOCKS * B_BYTES + warpgroup * SLABS * SLAB_BYTES;
    if constexpr (SPARSE) {
#pragma unroll
        for (u32 block = 0; block < BLOCKS; ++block)
#pragma unroll
            for (u32 slab = 0; slab < SLABS; ++slab) {
                const u32 words = slabs + block * A_BYTES + slab * SLAB_BYTES + METADATA_OFFSET;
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
                const u64 a = matrix_descriptor<32 * PARTS>(a16 + (block * A_BYTES + slab * SLAB_BYTES + part * 32) / 16);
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
        Metadata metadata = {};
        multiply_stage(acc, metadata, ring.stage(), writer.warpgroup, step != steps.begin);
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
