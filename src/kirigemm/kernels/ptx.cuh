// This is the inline PTX of the Hopper kernels, one instruction to a function. Shared memory is addressed by 32-bit
// offsets.

#include "numbers.cuh"

struct alignas(64) TensorMap {
    u64 opaque[16];
};

// ---- Threads, clusters and grids

INLINE bool elect_one() {
    u32 elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// Lane 0's value, which the compiler then knows to be the same across the warp.
INLINE u32 warp_uniform(u32 value) {
    asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, 0xffffffff;" : "+r"(value));
    return value;
}

// The same value, which ptxas must keep in a register, as it cannot see how to work it out again.
INLINE u32 kept(u32 value) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, 0, 31, 0xffffffff;" : "+r"(value));
    return value;
}

// `max`, which the compiler may not move to before a wait.
INLINE u32 max_here(u32 value, u32 least) {
    asm volatile("max.u32 %0, %0, %1;" : "+r"(value) : "r"(least) : "memory");
    return value;
}

INLINE void sync_warp() { asm volatile("bar.warp.sync 0xffffffff;" ::: "memory"); }

INLINE void sync_threads(u32 barrier, u32 threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

INLINE u32 cluster_rank() {
    u32 rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

INLINE u32 cluster_index() {
    u32 index;
    asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
    return index;
}

INLINE u32 cluster_count() {
    u32 count;
    asm("mov.u32 %0, %%nclusterid.x;" : "=r"(count));
    return count;
}

// Waits for every thread of the cluster that has not exited, and orders no memory.
INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// Also shows each CTA what the others wrote to their own shared memory. The older form flushes global writes as well.
INLINE void sync_cluster_shared() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    sync_cluster();
#else
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

INLINE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

template <u32 REGISTERS> INLINE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <u32 REGISTERS> INLINE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// ---- Shared memory

INLINE u32 shared_address(const void* pointer) {
    u32 address;
    asm("{ .reg .u64 wide; cvta.to.shared.u64 wide, %1; cvt.u32.u64 %0, wide; }" : "=r"(address) : "l"(pointer));
    return address;
}

// The same place in another CTA of the cluster.
INLINE u32 peer_address(u32 address, u32 rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

INLINE u32 load_shared_u8(u32 address) {
    u32 value;
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}

INLINE u16 load_shared_u16(u32 address) {
    u16 value;
    asm volatile("ld.shared.u16 %0, [%1];" : "=h"(value) : "r"(address) : "memory");
    return value;
}

INLINE u32 load_shared_u32(u32 address) {
    u32 value;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}

INLINE void load_shared(u32 (&words)[2], u32 address) {
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(address) : "memory");
}

INLINE void load_shared(u32 (&words)[4], u32 address) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
}

INLINE void store_shared_quad(u32 address, const float* values) {
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(values[0]), "f"(values[1]),
                 "f"(values[2]), "f"(values[3])
                 : "memory");
}

// These three move sums, which are floats or integers.
template <typename Word> INLINE void load_peer(Word (&values)[4], u32 address) {
    u32 bits[4];
    asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits[0]), "=r"(bits[1]), "=r"(bits[2]), "=r"(bits[3])
                 : "r"(address)
                 : "memory");
#pragma unroll
    for (u32 i = 0; i < 4; ++i) values[i] = __builtin_bit_cast(Word, bits[i]);
}

template <typename Word> INLINE void store_shared(u32 address, Word value) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(__builtin_bit_cast(u32, value)) : "memory");
}

template <typename Word> INLINE void store_shared(u32 address, Word first, Word second) {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(__builtin_bit_cast(u32, first)),
                 "r"(__builtin_bit_cast(u32, second))
                 : "memory");
}

INLINE void store_shared_if(bool condition, u32 address, u32 value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.volatile.shared.u32 [%1], %2; }" ::"r"(u32(condition)),
                 "r"(address), "r"(value)
                 : "memory");
}

// Stores 2 or 4 matrices of 8 x 8 16-bit elements. Lane 8i + r gives the address of row r of matrix i.
template <u32 COUNT, bool TRANSPOSE> INLINE void store_matrices_if(bool condition, u32 address, const u32* words) {
#define STMATRIX(form, registers, ...)                                                                         \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p stmatrix.sync.aligned.m8n8." form ".shared.b16 [%1], " \
                 registers "; }" ::"r"(u32(condition)), "r"(address), __VA_ARGS__ : "memory")
    if constexpr (COUNT == 4) {
        if constexpr (TRANSPOSE)
            STMATRIX("x4.trans", "{%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
        else STMATRIX("x4", "{%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    } else {
        if constexpr (TRANSPOSE) STMATRIX("x2.trans", "{%2, %3}", "r"(words[0]), "r"(words[1]));
        else STMATRIX("x2", "{%2, %3}", "r"(words[0]), "r"(words[1]));
    }
#undef STMATRIX
}

// The stages leave little of L1, and a plain store waits for room there.
template <typename Value> INLINE void store_global_if(bool condition, void* address, const Value& value) {
#define STORE(form, ...)                                                                        \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.L1::no_allocate." form "; }" \
                 ::"r"(u32(condition)), "l"(address), __VA_ARGS__ : "memory")
    u32 words[4] = {};
    memcpy(words, &value, sizeof value);
    if constexpr (sizeof value == 1) STORE("b8 [%1], %2", "r"(words[0]));
    else if constexpr (sizeof value == 2) STORE("b16 [%1], %2", "r"(words[0]));
    else if constexpr (sizeof value == 4) STORE("b32 [%1], %2", "r"(words[0]));
    else if constexpr (sizeof value == 8) STORE("v2.b32 [%1], {%2, %3}", "r"(words[0]), "r"(words[1]));
    else STORE("v4.b32 [%1], {%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
#undef STORE
}

// Orders the ordinary accesses to shared memory that this thread has made or waited for before those of TMA and wgmma.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Barriers in shared memory

INLINE void barrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void barrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The barrier may be in any CTA of the cluster.
INLINE void barrier_arrive_if(bool condition, u32 barrier) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(barrier),
        "r"(u32(condition))
        : "memory");
}

INLINE void barrier_arrive_times(u32 count, u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

INLINE void barrier_wait(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                     barrier),
                 "r"(parity)
                 : "memory");
}

// Tells whether `barrier_wait` would return at once, and then orders memory as it does.
INLINE bool barrier_test(u32 barrier, u32 parity) {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return done;
}

// ---- Copies that take any address

INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The compiler may not move this out of a loop, where it would hold a 64-bit offset for each row.
INLINE const char* row_address(const char* start, u32 row, u32 pitch_bytes) {
    asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(start) : "r"(row), "r"(pitch_bytes));
    return start;
}

INLINE void copy_async_4(u32 to, const void* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Reads only the first `size_bytes`, and fills the rest with zeros.
INLINE void copy_async_16_if(bool condition, u32 to, const void* from, u32 size_bytes) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16, %3; }" ::"r"(
                     u32(condition)),
                 "r"(to), "l"(from), "r"(size_bytes)
                 : "memory");
}

// Makes one of the arrivals that the barrier expects, once this thread's copies have landed.
INLINE void barrier_arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- TMA

struct Coordinates {
    u32 inner, middle, outer;
};

// L2 policies, as the hardware encodes them. `createpolicy` cannot make the default one: loads under its
// "evict_normal" ran about a fifth slower.
[[maybe_unused]] constexpr u64 DEFAULT_POLICY = 0x1000000000000000;
[[maybe_unused]] constexpr u64 EVICT_FIRST = 0x12f0000000000000;

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

INLINE void tma_prefetch(const TensorMap& map, Coordinates at, u64 policy) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(&map),
                 "r"(at.inner), "r"(at.middle), "r"(at.outer), "l"(policy)
                 : "memory");
}

// Unless `ctas` is 0, the box and the barrier's byte count go to the same offsets in each CTA whose bit it has.
INLINE void tma_load(u32 to, u32 barrier, u16 ctas, const TensorMap& map, Coordinates at, u64 policy) {
    if (ctas)
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                     ".L2::cache_hint [%0], [%2, {%3, %4, %5}], [%1], %7, %6;" ::"r"(to),
                     "r"(barrier), "l"(&map), "r"(at.inner), "r"(at.middle), "r"(at.outer), "l"(policy), "h"(ctas)
                     : "memory");
    else
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%2, {%3, %4, %5}], [%1], %6;" ::"r"(to),
                     "r"(barrier), "l"(&map), "r"(at.inner), "r"(at.middle), "r"(at.outer), "l"(policy)
                     : "memory");
}

INLINE void tma_store(const TensorMap& map, Coordinates at, u32 from) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
                 "r"(at.inner), "r"(at.middle), "r"(at.outer), "r"(from)
                 : "memory");
}

INLINE void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's last PENDING groups of stores have read their shared memory.
template <u32 PENDING> INLINE void tma_wait_for_reads() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// ---- wgmma. The multiply itself is generated, since its operand list depends on the tile.

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <u32 PENDING> INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of a multiply's register across a fence or a wait.
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
INLINE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }

// Describes a matrix whose lines are LINE_BYTES long and swizzled at that width. Lines run along k, or across it if
// TRANSPOSED; such a matrix is boxes of 64 lines. `address16` is its offset in this CTA's shared memory, in units of
// 16 bytes.
template <u32 LINE_BYTES, bool TRANSPOSED> INLINE u64 matrix_descriptor(u32 address16) {
    constexpr u64 swizzle = LINE_BYTES == 128 ? 1 : LINE_BYTES == 64 ? 2 : LINE_BYTES == 32 ? 3 : 0;
    constexpr u64 eight_lines16 = 8 * LINE_BYTES / 16;
    // With no swizzle there is one box, and this field takes over the step to the next eight lines.
    constexpr u32 box16 = !TRANSPOSED ? 0 : swizzle ? 8 * eight_lines16 : eight_lines16;
    return swizzle << 62 | eight_lines16 << 32 | (address16 + (box16 << 16));
}
