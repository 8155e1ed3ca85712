// The block-scaled format multiplies FP8 by FP8, where both operands have scales for each block of 128 columns.
//
// The tensor cores sum one block of one slab. That is multiplied by the product of its two scales, and added in fp32.
// Both kinds of scale lie behind the weight's codes in a stage. The gather warp can copy x's whatever their strides,
// but that slows a large tile by an eighth. So where x is A and their layout allows it, TMA loads them with x.

#include "hopper/mainloop/stage.cuh"
#include "hopper/mainloop/scales.cuh"
#include "hopper/mainloop/promoting.cuh"

constexpr u32 TOKENS = WEIGHTS_ON_A ? TILE_B : TILE_A;

// A box of x's scales starts on 16 bytes, and a group on any row. So a tile's first stage says, in a word behind that
// box, how many bytes of it to skip.
[[maybe_unused]] constexpr u32 SKIP_OFFSET = X_SCALES_OFFSET + 4 * TOKENS + 16;

// Gives where in a stage the weight's share of a block starts.
INLINE u32 weight_offset(u32 block) { return WEIGHTS_ON_A ? BLOCKS * B_BYTES + block * A_BYTES : block * B_BYTES; }

__device__ const float ONE = 1;  // the scale of an x that has none

#define SCALES_PARAMETERS \
    , const __grid_constant__ TensorMap map_scales, const float *x_scales, const __grid_constant__ XScales x_layout
#if WEIGHTS_ON_A
#define FORMAT_PARAMETERS SCALES_PARAMETERS
#define INPUTS {map_a, map_b, map_scales, x_layout.present ? x_scales : &ONE, x_layout, nullptr}
#else
#define FORMAT_PARAMETERS SCALES_PARAMETERS, const __grid_constant__ TensorMap map_x_scales
#define INPUTS {map_a, map_b, map_scales, x_layout.present ? x_scales : &ONE, x_layout, &map_x_scales}
#endif

struct Inputs {
    const TensorMap &a, &b, &scales;
    const float* x_scales;
    const XScales& x_layout;
    const TensorMap* x_scales_map;

    template <bool IS_A, typename Move>
    INLINE void for_each_box(const Params& p, Origin origin, u32 block, Move move) const {
        for_each_plain_box<IS_A>(p, IS_A ? a : b, origin, block, move);
        if constexpr (IS_A == WEIGHTS_ON_A) move_scales(scales, origin, block, move);
        if (IS_A && !WEIGHTS_ON_A && !p.format_gathers) {
            const u32 x_offset = BLOCKS * B_BYTES + block % BLOCKS * A_BYTES;  // which `move` counts from
            move(*x_scales_map, {GROUPED ? origin.row / 4 * 4 : origin.row, block, 0},
                 weight_offset(block % BLOCKS) + X_SCALES_OFFSET - x_offset);
        }
    }

    INLINE void begin_tile(u32 stage, Origin origin) const { store_shared(stage + SKIP_OFFSET, origin.row % 4 * 4); }
};

// Copies x's scales for one tile. Rows past the last one take its scales.
struct Gatherer {
    static constexpr u32 EACH = (TOKENS + 31) / 32;

    const Inputs& inputs;
    const float* matrix;
    u32 rows[EACH];

    // `x_rows` says where each row of the product lies in x, or is null.
    INLINE Gatherer(const Params& p, const Inputs& inputs, TileCoord coord, const int* x_rows) : inputs(inputs) {
        matrix = inputs.x_scales + batch_offset(p.batches, inputs.x_layout.batches, coord.batch);
        const u32 last = GROUPED ? outer_end(p, coord) - 1 : inputs.x_layout.last_row;
#pragma unroll
        for (u32 i = 0; i < EACH; ++i) {
            rows[i] = min((WEIGHTS_ON_A ? coord.b : coord.a) + 32 * i + threadIdx.x % 32, last);
            if (x_rows) rows[i] = x_rows[rows[i]];
        }
    }

    INLINE void copy(const Params& p, u32 stage, u32 step) const {
        const u32 lane = threadIdx.x % 32;
#pragma unroll
        for (u32 block = 0; block < BLOCKS; ++block) {
            const float* const column =
                matrix + min(step * BLOCKS + block, p.blocks - 1) * inputs.x_layout.block_stride;
            const u32 to = stage + weight_offset(block) + X_SCALES_OFFSET + 4 * lane;
#pragma unroll
            for (u32 i = 0; i < EACH; ++i)
                if (32 * i + lane < TOKENS) copy_async_4(to + 128 * i, column + rows[i] * inputs.x_layout.row_stride);
        }
    }
};

// Holds the scales of a thread's sums for one block.
struct Factors {
    // With the weight on B, its rows share scales, so a thread has one for each slab of B.
    static constexpr u32 COLUMNS = WEIGHTS_ON_A ? TILE_B / 4 : TILE_B / SLAB_ROWS;

    float rows[SLABS][2], columns[COLUMNS];

    INLINE void load(u32 stage, u32 block, const auto& consumer) {
        const u32 at = stage + weight_offset(block), warpgroup = consumer.warpgroup;
        ScalePair pair;
#pragma unroll
        for (u32 slab = 0; slab < SLABS; ++slab)
            if constexpr (WEIGHTS_ON_A) {
                pair.load(at + SCALES_OFFSET + slab_offset(warpgroup, slab, RECORD_BYTES) + own_scales_offset());
                rows[slab][0] = pair.value(0), rows[slab][1] = pair.value(!SHARES_SCALES);
            } else {
                const u32 own =
                    at + X_SCALES_OFFSET + consumer.skipped_bytes + 4 * (slab * SLAB_ROWS + first_place(warpgroup).a);
                rows[slab][0] = __uint_as_float(load_shared_u32(own));
                rows[slab][1] = __uint_as_float(load_shared_u32(own + 32));
            }
#pragma unroll
        for (u32 i = 0; i < COLUMNS; i += WEIGHTS_ON_A ? 2 : 1)
            if constexpr (WEIGHTS_ON_A) {
                u32 bits[2];
                load_shared(bits, at + X_SCALES_OFFSET + threadIdx.x % 4 * 8 + i * 16);
                columns[i] = __uint_as_float(bits[0]), columns[i + 1] = __uint_as_float(bits[1]);
            } else {
                pair.load(at + SCALES_OFFSET + i * RECORD_BYTES);
                columns[i] = pair.value(0);
            }
    }

    // Makes the scales seem to depend on a sum. Otherwise ptxas multiplies the rows' by the columns' between two
    // wgmma instructions, the second of which then waits for shared memory.
    INLINE void combine_after(float& sum, const Params& p) {
        if constexpr (WEIGHTS_ON_A) {
            pin(sum);
            const u32 zero = __float_as_uint(sum) & p.stages >> 8;
#pragma unroll
            for (u32 i = 0; i < 2 * SLABS; ++i) {
                float& scale = rows[i / 2][i % 2];
                scale = SHARES_SCALES && i % 2 ? rows[i / 2][0] : __uint_as_float(__float_as_uint(scale) | zero);
            }
        }
    }

    // One lane hands the stage back for its whole warp.
    INLINE void finish_reading() const { sync_warp(); }

    INLINE float of(u32 slab, u32 sum) const {
        return rows[slab][sum / 2 % 2] * columns[WEIGHTS_ON_A ? sum / 4 * 2 + sum % 2 : sum / 32];
    }
};

struct Mainloop : Consumer {
    using Consumer::Consumer;
    u32 skipped_bytes = 0;

    INLINE void multiply(Accumulators& acc, Steps steps, TileWriter& writer) {
        if (GROUPS_ON_A && !p.format_gathers)
            pipeline.wait_until_full(), skipped_bytes = load_shared_u32(pipeline.stage() + SKIP_OFFSET);
        multiply_promoting<Factors>(*this, acc, steps, writer);
    }
};
