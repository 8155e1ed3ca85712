// The inline PTX of the Hopper kernels, one instruction to a function. Shared memory is addressed by 32-bit offsets.

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct alignas(64) TensorMap {
    u64 opaque[16];
};

#define INLINE __device__ __forceinline__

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

// The same value, of which the compiler knows nothing.
INLINE u32 opaque(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}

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

INLINE void load_peer(float (&values)[4], u32 address) {
    asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
                 : "r"(address)
                 : "memory");
}

INLINE void store_shared(u32 address, float value) {
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

INLINE void store_shared(u32 address, float first, float second) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(first), "f"(second) : "memory");
}

INLINE void store_shared_if(bool condition, u32 address, u32 value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.volatile.shared.u32 [%1], %2; }" ::"r"(u32(condition)),
                 "r"(address), "r"(value)
                 : "memory");
}

// Stores 2 or 4 matrices of 8 x 8 16-bit elements. Lane 8i + r gives the address of row r of matrix i.
template <u32 COUNT> INLINE void store_matrices(u32 address, const u32* words, bool transpose) {
#define STMATRIX(form, registers, ...) \
    asm volatile("stmatrix.sync.aligned.m8n8." form ".shared.b16 [%0], " registers ";" ::"r"(address), __VA_ARGS__ : "memory")
    if constexpr (COUNT == 4) {
        if (transpose)
            STMATRIX("x4.trans", "{%1, %2, %3, %4}", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
        else STMATRIX("x4", "{%1, %2, %3, %4}", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    } else {
        if (transpose) STMATRIX("x2.trans", "{%1, %2}", "r"(words[0]), "r"(words[1]));
        else STMATRIX("x2", "{%1, %2}", "r"(words[0]), "r"(words[1]));
    }
#undef STMATRIX
}

// Orders this thread's ordinary accesses to shared memory before those of TMA and wgmma.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Barriers in shared memory

INLINE void barrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// The barrier may be in any CTA of the cluster.
INLINE void barrier_arrive_if(bool condition, u32 barrier) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(barrier),
        "r"(u32(condition))
        : "memory");
}

INLINE void barrier_wait(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                     barrier),
                 "r"(parity)
                 : "memory");
}

// ---- TMA

struct Coordinates {
    u32 inner, middle, outer;
};

// L2 policies, as the hardware encodes them. `createpolicy` cannot make the default one: loads under its
// "evict_normal" ran about a fifth slower.
constexpr u64 DEFAULT_POLICY = 0x1000000000000000;
constexpr u64 EVICT_FIRST = 0x12f0000000000000;

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

INLINE void tma_prefetch(const TensorMap& map, Coordinates at, u64 policy) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(&map),
                 "r"(at.inner), "r"(at.middle), "r"(at.outer), "l"(policy)
                 : "memory");
}

// With `to_pair`, the box and the barrier's byte count go to the same offsets in CTAs 0 and 1 of the cluster.
INLINE void tma_load(u32 to, u32 barrier, bool to_pair, const TensorMap& map, Coordinates at, u64 policy) {
    if (to_pair)
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                     ".L2::cache_hint [%0], [%2, {%3, %4, %5}], [%1], %7, %6;" ::"r"(to),
                     "r"(barrier), "l"(&map), "r"(at.inner), "r"(at.middle), "r"(at.outer), "l"(policy), "h"(u16(3))
                     : "memory");
    else
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%2, {%3, %4, %5}], [%1], %6;" ::"r"(to),
                     "r"(barrier), "l"(&map), "r"(at.inner), "r"(at.middle), "r"(at.outer), "l"(policy)
                     : "memory");
}

INLINE void tma_store(const TensorMap& map, u32 inner, u32 outer, u32 from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
                 "r"(inner), "r"(outer), "r"(from)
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

// Keeps the compiler from moving a use of an accumulator across a wait.
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// Describes a k-major matrix whose rows are ROW_BYTES long and swizzled at that width. `address16` is its offset in
// this CTA's shared memory, in units of 16 bytes.
template <u32 ROW_BYTES> INLINE u64 matrix_descriptor(u32 address16) {
    constexpr u64 swizzle = ROW_BYTES == 128 ? 1 : 2;
    constexpr u64 eight_rows16 = 8 * ROW_BYTES / 16;
    return swizzle << 62 | eight_rows16 << 32 | address16;
}

// ---- Conversions, to nearest even, with `low` in the low half

INLINE u32 pack_bf16(float low, float high) {
    u32 pair;
    asm volatile("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

INLINE u32 pack_f16(float low, float high) {
    u32 pair;
    asm volatile("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}
