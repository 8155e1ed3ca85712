// Stands in for ptx.cuh and halves.cuh on a CPU. The threads of a cluster are run by hopper_on_host.cpp.

#include "numbers_on_host.h"

// hopper_on_host.py writes this in place of the driver's descriptor.
struct TensorMap {
    u64 address, sizes[3], strides_bytes[2];
    u32 box[3], element_bytes, swizzle_bytes, unused[15];
};

struct Coordinates {
    u32 inner, middle, outer;
};

namespace emulator {

struct Index {
    u32 x, y, z;
};

struct Launch {
    u32 grid[3], threads, cluster, smem_bytes;
    const char* const* spans;  // of global memory that TMA and cp.async may touch: pairs of edges, and then null
};

// Names one wgmma instruction.
struct Multiply {
    u32 columns, k;
    const char *a_type, *b_type;
    bool is_sparse, a_transposed, b_transposed;
};

struct Place {
    Index thread, cta, ctas;
    u32 rank, cluster;
    unsigned char* shared;
};
extern Place here;

u32 run(const Launch& launch, void (*body)(void*), void* argument);  // gives the count of faults
char* smem(u32 address, u32 bytes);
u32 shuffle(u32 value, u32 lane);
void sync_warp();
void sync_threads(u32 barrier, u32 threads);
void sync_cluster();
void barrier_init(u32 barrier, u32 arrivals);
void barrier_arrive(u32 barrier, u32 expected_bytes);
void barrier_wait(u32 barrier, u32 parity);
bool barrier_test(u32 barrier, u32 parity);
void copy(u32 to, const void* from, u32 bytes, u32 read_bytes);
void arrive_after_copies(u32 barrier);
void tma_load(u32 to, u32 barrier, const TensorMap& map, Coordinates at);
void tma_store(const TensorMap& map, Coordinates at, u32 from);
void tma_commit();
void tma_wait(u32 pending);
void store_matrices(u32 address, const u32* words, u32 count, bool transpose);
void multiply(const Multiply& form, void* sums, u64 a, const u32* fragment, u64 b, u32 metadata, u32 selector,
              bool add);
void multiply_commit();
void multiply_wait(u32 pending);

}  // namespace emulator

#ifdef KERNEL
#define shared emulator::here.shared
#define threadIdx emulator::here.thread
#define blockIdx emulator::here.cta
#define gridDim emulator::here.ctas
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __shared__ static
#define __align__ alignas

struct alignas(16) uint4 {
    u32 x, y, z, w;
};

template <class Word> Word __shfl_sync(u32, Word value, u32 lane) {
    return same_bits<Word>(emulator::shuffle(same_bits<u32>(value), lane % 32));
}
template <class Word>
Word __shfl_xor_sync(u32, Word value, u32 mask) {
    return __shfl_sync(0, value, threadIdx.x ^ mask);
}
inline u32 __shfl_up_sync(u32, u32 value, u32 by) {
    return __shfl_sync(0, value, threadIdx.x - by * (threadIdx.x % 32 >= by));
}
inline bool __any_sync(u32, bool any) {
    for (u32 mask = 1; mask < 32; mask *= 2) any |= __shfl_xor_sync(0, u32(any), mask);
    return any;
}
inline u32 __umulhi(u32 x, u32 y) { return u64(x) * y >> 32; }
inline u32 atomicAdd(u32* cell, u32 value) { return std::exchange(*cell, *cell + value); }
inline u32 min(u32 x, int y) { return min(x, u32(y)); }
inline u32 min(int x, u32 y) { return min(u32(x), y); }
inline void __syncwarp() { emulator::sync_warp(); }
inline void __syncthreads() { emulator::sync_threads(0, 0); }

// ---- Threads and clusters. An address in shared memory carries its CTA's rank in its top byte, as on the card.

using emulator::barrier_init, emulator::barrier_wait, emulator::sync_cluster, emulator::sync_threads,
    emulator::sync_warp;
using emulator::tma_commit, emulator::tma_store;

inline bool elect_one() { return threadIdx.x % 32 == 0; }
inline u32 warp_uniform(u32 value) { return value; }
inline u32 kept(u32 value) { return value; }
inline u32 max_here(u32 value, u32 least) { return max(value, least); }
inline u32 cluster_rank() { return emulator::here.rank; }
inline u32 cluster_index() { return blockIdx.x / emulator::here.cluster; }
inline u32 cluster_count() { return gridDim.x / emulator::here.cluster; }
inline void sync_cluster_shared() { sync_cluster(); }
inline u32 peer_address(u32 address, u32 rank) { return address % (1 << 24) + (rank << 24); }
inline u32 shared_address(const void*) { return peer_address(1024, cluster_rank()); }

// These change only speed, or an order that the emulator keeps anyway.
constexpr auto nothing = [](auto&&...) {};
constexpr auto wait_for_earlier_kernels = nothing, let_next_kernel_start = nothing, fence_async_proxy = nothing,
               fence_barrier_init = nothing, prefetch_map = nothing, wgmma_fence = nothing, wait_for_copies = nothing;
template <u32> void grow_registers() {}
template <u32> void shrink_registers() {}
template <class Word> requires(sizeof(Word) == 4) void pin(Word&) {}
inline void tma_prefetch(const TensorMap&, Coordinates, u64) {}
constexpr u64 DEFAULT_POLICY = 0, EVICT_FIRST = 1;

// ---- Shared memory

template <class Value>
Value& in_shared(u32 address) {
    return *reinterpret_cast<Value*>(emulator::smem(address, sizeof(Value)));
}
inline u32 load_shared_u8(u32 address) { return in_shared<u8>(address); }
inline u16 load_shared_u16(u32 address) { return in_shared<u16>(address); }
inline u32 load_shared_u32(u32 address) { return in_shared<u32>(address); }
template <class Words>
void load_shared(Words& words, u32 address) {
    std::memcpy(words, in_shared<Words>(address), sizeof words);
}
template <class Words> void load_peer(Words& words, u32 address) { load_shared(words, address); }
inline void store_shared_quad(u32 address, const float* values) {
    std::memcpy(emulator::smem(address, 16), values, 16);
}
template <class... Words> void store_shared(u32 address, Words... values) {
    const u32 words[] = {same_bits<u32>(values)...};
    std::memcpy(emulator::smem(address, sizeof words), words, sizeof words);
}
inline void store_shared_if(bool condition, u32 address, u32 value) {
    if (condition) store_shared(address, value);
}
template <class Value> void store_global_if(bool condition, void* address, const Value& value) {
    if (condition && reinterpret_cast<u64>(address) % sizeof value) __builtin_trap();
    if (condition) __builtin_memcpy(address, &value, sizeof value);
}
template <u32 COUNT, bool TRANSPOSE> void store_matrices_if(bool condition, u32 address, const u32* words) {
    if (condition) emulator::store_matrices(address, words, COUNT, TRANSPOSE);
}

// ---- Barriers, copies and multiplies

inline void barrier_arrive_expecting(u32 barrier, u32 bytes) { emulator::barrier_arrive(barrier, bytes); }
inline void barrier_arrive(u32 barrier) { emulator::barrier_arrive(barrier, 0); }
inline void barrier_arrive_if(bool condition, u32 barrier) {
    if (condition) barrier_arrive(barrier);
}
inline void barrier_arrive_times(u32 count, u32 barrier) {
    while (count--) barrier_arrive(barrier);
}
inline void barrier_arrive_after_copies(u32 barrier) { emulator::arrive_after_copies(barrier); }
using emulator::barrier_test;
inline const char* row_address(const char* start, u32 row, u32 pitch_bytes) { return start + u64(row) * pitch_bytes; }
inline void copy_async_4(u32 to, const void* from) { emulator::copy(to, from, 4, 4); }
inline void copy_async_16_if(bool condition, u32 to, const void* from, u32 size_bytes) {
    if (condition) emulator::copy(to, from, 16, size_bytes);
}
inline void tma_load(u32 to, u32 barrier, u16 ctas, const TensorMap& map, Coordinates at, u64) {
    if (!ctas) return emulator::tma_load(to, barrier, map, at);
    for (u32 rank = 0; rank < 16; ++rank)
        if (ctas >> rank & 1) emulator::tma_load(peer_address(to, rank), peer_address(barrier, rank), map, at);
}
template <u32 PENDING> void tma_wait_for_reads() { emulator::tma_wait(PENDING); }
inline void wgmma_commit() { emulator::multiply_commit(); }
template <u32 PENDING> void wgmma_wait() { emulator::multiply_wait(PENDING); }

// ---- Bytes and halves

inline u32 permute_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }
inline u32 and_or(u32 word, u32 mask, u32 bits) { return (word & mask) | bits; }
inline u32 and_xor(u32 word, u32 mask, u32 bits) { return (word & mask) ^ bits; }
inline u32 max_halves(u32 x, u32 y) { return max(x & 0xffff, y & 0xffff) | max(x >> 16, y >> 16) << 16; }
inline u32 f16_from_e4m3_pair(u16 bytes) {
    return pack_f16(emulator::decode(bytes % 256, 4, 3), emulator::decode(bytes / 256, 4, 3));
}

inline void quadruple_here(float& value) { value *= 4; }

// Gives x * y + sign * z for each half, rounded once.
template <bool IS_BF16> u32 fused_halves(u32 x, u32 y, u32 z, int sign) {
    constexpr int EXPONENT = IS_BF16 ? 8 : 5, FRACTION = 15 - EXPONENT;
    const auto half = [&](u32 shift) {
        const auto value = [&](u32 pair) { return emulator::decode(pair >> shift & 0xffff, EXPONENT, FRACTION); };
        return emulator::encode(value(x) * value(y) + sign * value(z), EXPONENT, FRACTION) << shift;
    };
    return half(0) | half(16);
}
template <bool IS_BF16>
u32 subtract_halves(u32 x, u32 y) {
    return fused_halves<IS_BF16>(x, IS_BF16 ? 0x3f803f80 : 0x3c003c00, y, -1);
}
template <bool IS_BF16> u32 multiply_halves(u32 x, u32 y) { return fused_halves<IS_BF16>(x, y, 0, -1); }
template <bool IS_BF16> u32 multiply_add_halves(u32 x, u32 y, u32 z) { return fused_halves<IS_BF16>(x, y, z, 1); }

// Takes parameters as cuLaunchKernel does, and counts a fault if they are not the kernel's.
template <class... Parameters>
u32 run_clusters(void (*kernel)(Parameters...), const emulator::Launch& launch, void** values, int* sizes) {
    int i = 0;
    if (!((sizes[i++] == sizeof(Parameters)) && ...) || sizes[i] != 0) return 1;
    auto body = [&] { call(kernel, values, std::index_sequence_for<Parameters...>{}); };
    return emulator::run(launch, [](void* it) { (*static_cast<decltype(body)*>(it))(); }, &body);
}
#endif
