// Prunes to 2:4. A thread takes 4 rows of 8 columns: eight groups, or two tiles.
// Set ahead of this text: the types Weight and Score, HAS_SCORES and IN_TILES, and the constants of patterns.py.

#include "sparsify/dense.cuh"
#include "sparsify/tile_search.cuh"

template <class Type>
using Band = Patch<typename Type::Bits, 4, 1>;

// An entry stays if it beats two of the other three, and the earlier of two equals wins. Wins are counted in floats,
// since the floating-point units are otherwise idle.
INLINE void keep_in_strip(const float* ranks, bool* kept) {
    float wins[4] = {0, 1, 2, 3};  // each starts out beating those before it
#pragma unroll
    for (int first = 0; first < 4; ++first) {
#pragma unroll
        for (int second = first + 1; second < 4; ++second) {
            const float first_wins = ranks[first] >= ranks[second] ? 1.0f : 0.0f;
            wins[first] += first_wins;
            wins[second] -= first_wins;
        }
        kept[first] = wins[first] >= 2;
    }
}

// Left alone, the rare wide searches would take so many registers that too few loads were in flight.
constexpr int CTAS_PER_SM = HAS_SCORES ? 4 : IN_TILES ? 5 : 8;

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    prune(const u16* __restrict__ weights, const Score::Bits* __restrict__ scores, u16* __restrict__ out,
          u64* first_nan, Shape shape, Strides weight_strides, Strides score_strides) {
    constexpr u32 THREADS_ACROSS = CTA_COLUMNS / RUN;
    const u32 ctas_across = (shape.k + CTA_COLUMNS - 1) / CTA_COLUMNS;
    const u32 top = blockIdx.x / ctas_across * CTA_ROWS + threadIdx.x / THREADS_ACROSS * 4;
    const u32 left = blockIdx.x % ctas_across * CTA_COLUMNS + threadIdx.x % THREADS_ACROSS * RUN;
    if (top >= shape.n || left >= shape.k) return;

    // Past the edge, a strip holds entries that lose to every real one, and a tile holds zeros.
    Band<Weight> band{top, left};
    Band<Score> score_band{top, left};
    band.load(weights, shape, weight_strides);
    if (HAS_SCORES) score_band.load(scores, shape, score_strides, IN_TILES ? 0 : Score::MINUS_INFINITY);

    const auto weight_at = [&](int row, int column) { return Weight::to_float(band.runs[row][0][column]); };
    const auto rank_at = [&](int row, int column) {
        return HAS_SCORES ? Score::to_float(score_band.runs[row][0][column]) : fabsf(weight_at(row, column));
    };

    // Magnitudes sum to NaN only if one of them is NaN.
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * RUN; ++i) {
        sums[i / RUN] += fabsf(weight_at(i / RUN, i % RUN));
        if (HAS_SCORES) sums[i / RUN] += fabsf(rank_at(i / RUN, i % RUN));
    }
    if (isnan(sums[0] + sums[1] + sums[2] + sums[3])) {
        int first = 0;
#pragma unroll
        for (int i = 4 * RUN - 1; i >= 0; --i) {
            if (isnan(weight_at(i / RUN, i % RUN)) || isnan(rank_at(i / RUN, i % RUN))) first = i;
        }
        return report_fault(first_nan, shape, top + first / RUN, left + first % RUN);
    }

#pragma unroll
    for (int side = 0; side < 2; ++side) {
        Tile tile;
#pragma unroll
        for (int i = 0; i < 16; ++i) tile.ranks[i] = rank_at(i / 4, 4 * side + i % 4);

        bool kept[16];
        if (IN_TILES) {
            const u32 mask = keep_in_tile<sizeof(Score::Bits) == 2>(tile);
#pragma unroll
            for (int i = 0; i < 16; ++i) kept[i] = mask >> i & 1;
        } else {
#pragma unroll
            for (int i = 0; i < 16; i += 4) keep_in_strip(tile.ranks + i, kept + i);
        }

#pragma unroll
        for (int i = 0; i < 16; ++i) {
            if (!kept[i]) band.runs[i / 4][0].words[2 * side + i % 4 / 2] &= i % 2 ? 0x0000ffff : 0xffff0000;
        }
    }
    band.store(out, shape);
}
