// Each of these kernels repeats one thing, for calibration/microbenchmarks.py to time. A macro chooses the kernel.

#include "ptx.cuh"

#if defined(HOLD)

INLINE u32 read_clock() {
    u32 cycles;
    asm volatile("mov.u32 %0, %%clock;" : "=r"(cycles));
    return cycles;
}

// Keeps its SM for so many cycles after it has let the next kernel start, as a product does for its last steps.
extern "C" __global__ void hold(u32 cycles) {
    wait_for_earlier_kernels();
    let_next_kernel_start();
    if (threadIdx.x) return;
    const u32 start = read_clock();
#pragma unroll 1
    for (u32 poll = 0; poll < cycles; ++poll)
        if (read_clock() - start >= cycles) break;
}

#elif defined(CHASE)

// Follows a chain from word 0, past L1. Each link holds the index of the next.
extern "C" __global__ void chase(const u32* chain, u32* end, u32 loads) {
    u32 index = 0;
#pragma unroll 1
    for (u32 load = 0; load < loads; ++load)
        asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(index) : "l"(chain + index) : "memory");
    *end = index;
}

#elif defined(COPY)

extern __shared__ __align__(1024) u8 shared[];  // the stages, and then a barrier for each

INLINE void wait_or_trap(u32 barrier, u32 parity) {
#pragma unroll 1
    for (u32 poll = 0; poll < 1 << 24; ++poll)
        if (barrier_test(barrier, parity)) return;
    asm volatile("trap;");
}

// One thread loads its CTA's STAGES boxes through TMA, round and round, and then stores them likewise.
extern "C" __global__ void copy(const __grid_constant__ TensorMap from, const __grid_constant__ TensorMap to, u32 loads,
                                u32 stores) {
    const auto stage = [](u32 box) { return shared_address(shared) + box % STAGES * BOX_BYTES; };
    const auto barrier = [](u32 box) { return shared_address(shared) + STAGES * BOX_BYTES + box % STAGES * 8; };
    const auto place = [](u32 box) { return Coordinates{0, box % STAGES * BOX_LINES, blockIdx.x}; };
    if (!elect_one()) return;
    for (u32 box = 0; box < STAGES; ++box) barrier_init(barrier(box), 1);
    fence_barrier_init();
    fence_async_proxy();

#pragma unroll 1
    for (u32 box = 0; box < loads + STAGES; ++box) {
        if (box >= STAGES) wait_or_trap(barrier(box), (box / STAGES - 1) % 2);
        if (box >= loads) continue;
        barrier_arrive_expecting(barrier(box), BOX_BYTES);
        tma_load(stage(box), barrier(box), 0, from, place(box), DEFAULT_POLICY);
    }
    fence_async_proxy();
#pragma unroll 1
    for (u32 box = 0; box < stores; ++box) {
        tma_store(to, place(box), stage(box));
        tma_commit();
        tma_wait_for_reads<STAGES - 1>();
    }
    tma_wait_for_reads<0>();  // shared memory must outlive the stores that read it
}

#elif defined(MEET)

// Repeats the barrier at which CTAs that share loads meet before their first.
extern "C" __global__ void meet(u32 barriers) {
#pragma unroll 1
    for (u32 barrier = 0; barrier < barriers; ++barrier) sync_cluster_shared();
}

#endif
