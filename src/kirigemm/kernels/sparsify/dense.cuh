// Dense matrices with any strides and alignment, read and written in runs of eight columns.
//
// In this family no thread talks to another, except to report a fault. So the tests can run the kernels on a CPU.

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__

#ifdef __CUDACC__
INLINE float half_to_float(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
#endif

// Element types, under the names that the array libraries use.
struct bfloat16 {
    using Bits = u16;
    static constexpr Bits MINUS_INFINITY = 0xff80;
    static INLINE float to_float(Bits bits) { return __uint_as_float(u32(bits) << 16); }
};
struct float16 {
    using Bits = u16;
    static constexpr Bits MINUS_INFINITY = 0xfc00;
    static INLINE float to_float(Bits bits) { return half_to_float(bits); }
};
struct float32 {
    using Bits = u32;
    static constexpr Bits MINUS_INFINITY = 0xff800000;
    static INLINE float to_float(Bits bits) { return __uint_as_float(bits); }
};
struct float64 {
    using Bits = u64;
    static constexpr Bits MINUS_INFINITY = 0xfff0000000000000;
    static INLINE float to_float(Bits bits) { return float(__longlong_as_double(bits)); }
};

struct Shape {
    u32 n, k;
};
struct Strides {  // in elements
    i64 row, column;
};

constexpr int RUN = 8;

// Eight neighbours in a row. They stay packed in words, so that they move 16 bytes at a time.
template <class Bits>
struct alignas(16) Run {
    u32 words[RUN * sizeof(Bits) / 4];

    INLINE Bits operator[](int i) const {
        if constexpr (sizeof(Bits) == 2) return Bits(words[i / 2] >> 16 * (i % 2));
        else if constexpr (sizeof(Bits) == 4) return words[i];
        else return words[2 * i] | u64(words[2 * i + 1]) << 32;
    }

    // The place must hold zero.
    INLINE void put(int i, Bits bits) {
        if constexpr (sizeof(Bits) == 2) words[i / 2] |= u32(bits) << 16 * (i % 2);
        else if constexpr (sizeof(Bits) == 4) words[i] = bits;
        else words[2 * i] = u32(bits), words[2 * i + 1] = u32(bits >> 32);
    }
};

// One thread's share of a matrix: ROWS rows, ROW_STEP apart, of RUNS runs each. It may reach past the matrix.
template <class Bits, int ROWS, int RUNS, int ROW_STEP = 1>
struct Patch {
    u32 top, left;
    Run<Bits> runs[ROWS][RUNS];

    INLINE u32 row(int r) const { return top + r * ROW_STEP; }

    INLINE void load(const Bits* matrix, Shape shape, Strides strides, Bits past_the_edge = 0) {
        if (moves_whole(matrix, shape, strides)) {
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
#pragma unroll
                for (int j = 0; j < RUNS; ++j)
                    runs[r][j] = reinterpret_cast<const Run<Bits>*>(matrix + row(r) * strides.row + left)[j];
            }
            return;
        }
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
#pragma unroll
            for (int i = 0; i < RUNS * RUN; ++i) {
                if (i % RUN == 0) runs[r][i / RUN] = {};
                const bool inside = row(r) < shape.n && left + i < shape.k;
                const i64 offset = row(r) * strides.row + (left + i) * strides.column;
                runs[r][i / RUN].put(i % RUN, inside ? matrix[offset] : past_the_edge);
            }
        }
    }

    INLINE void store(Bits* contiguous, Shape shape) const {
        if (moves_whole(contiguous, shape, {shape.k, 1})) {
#pragma unroll
            for (int r = 0; r < ROWS; ++r) {
#pragma unroll
                for (int j = 0; j < RUNS; ++j)
                    reinterpret_cast<Run<Bits>*>(contiguous + u64(row(r)) * shape.k + left)[j] = runs[r][j];
            }
            return;
        }
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
#pragma unroll
            for (int i = 0; i < RUNS * RUN; ++i) {
                if (row(r) < shape.n && left + i < shape.k)
                    contiguous[u64(row(r)) * shape.k + left + i] = runs[r][i / RUN][i % RUN];
            }
        }
    }

    INLINE bool moves_whole(const Bits* matrix, Shape shape, Strides strides) const {
        const bool aligned = (reinterpret_cast<u64>(matrix) | strides.row * sizeof(Bits)) % 16 == 0;
        return aligned && strides.column == 1 && row(ROWS - 1) < shape.n && left + RUNS * RUN <= shape.k;
    }
};

// Keeps the earliest faulty place in row-major order. It is stored inverted, so that a zeroed cell means no fault.
INLINE void report_fault(u64* first_fault, Shape shape, u32 row, u32 column) {
    const u64 inverted = ~(u64(row) * shape.k + column);
    // Looking first spares a matrix that is faulty everywhere from one atomic per thread.
    if (inverted > *static_cast<volatile u64*>(first_fault)) atomicMax(first_fault, inverted);
}
