// Prunes to 2:4, or 32-bit elements to 1:2. A thread takes 4 rows of 8 columns, so the result may replace the weights.
// Set ahead of this text: the types Weight and Score, HAS_SCORES, IN_TILES, LIKE_CUSPARSELT, and patterns.py's tables.

#include "sparsify/dense.cuh"
#include "sparsify/tile_search.cuh"

constexpr int RUN = 8;
constexpr bool IN_PAIRS = sizeof(Weight::Bits) == 4;
constexpr bool RANKS_ARE_SHORT = (HAS_SCORES ? sizeof(Score::Bits) : sizeof(Weight::Bits)) <= 2;

// cuSPARSELt narrows a magnitude back to its element's type, where that of int8 wraps round and that of e5m2 saturates.
template <class Type>
INLINE float narrowed(float magnitude, Type) {
    return magnitude;
}
INLINE float narrowed(float magnitude, int8) { return magnitude == 128 ? -128 : magnitude; }
INLINE float narrowed(float magnitude, float8_e5m2) { return isinf(magnitude) ? 57344 : magnitude; }

template <class Type>
using Band = Patch<typename Type::Bits, 4, RUN>;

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

// A sum of two floats without rounding (Knuth's two-sum). A number past every finite sum stands in for infinity.
struct ExactSum {
    double rounded, lost;

    INLINE ExactSum(float first, float second) {
        const double a = isinf(first) ? copysign(0x1p200, double(first)) : first;
        const double b = isinf(second) ? copysign(0x1p200, double(second)) : second;
        rounded = a + b;
        const double b_part = rounded - a;
        lost = (a - (rounded - b_part)) + (b - b_part);
    }

    INLINE bool operator>=(ExactSum other) const {
        return rounded == other.rounded ? lost >= other.lost : rounded > other.rounded;
    }
};

// Of the 2 x 2 entries of a Tile that start at these places, keeps one in each row. cuSPARSELt breaks ties otherwise.
INLINE void keep_in_square(const float* ranks, bool* kept) {
    if (IN_TILES) {
        kept[0] = LIKE_CUSPARSELT ? ranks[0] + ranks[5] > ranks[1] + ranks[4]
                                  : ExactSum(ranks[0], ranks[5]) >= ExactSum(ranks[1], ranks[4]);
        kept[4] = !kept[0];
    } else {
        kept[0] = LIKE_CUSPARSELT ? ranks[0] > ranks[1] : ranks[0] >= ranks[1];
        kept[4] = LIKE_CUSPARSELT ? ranks[4] > ranks[5] : ranks[4] >= ranks[5];
    }
    kept[1] = !kept[0];
    kept[5] = !kept[4];
}

// cuSPARSELt keeps the first pair with the largest rounded sum, so NaN stays only in the first two places.
INLINE void keep_largest_sum(const float* ranks, bool* kept) {
    float best = ranks[0] + ranks[1];
    u32 mask = 3;
#pragma unroll
    for (int first = 0; first < 3; ++first) {
#pragma unroll
        for (int second = first + 1; second < 4; ++second) {
            const float sum = ranks[first] + ranks[second];
            if (sum > best) best = sum, mask = 1 << first | 1 << second;
        }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) kept[i] = mask >> i & 1;
}

INLINE void choose(const Tile& tile, bool (&kept)[16]) {
    if constexpr (IN_PAIRS) {
#pragma unroll
        for (int square = 0; square < 4; ++square) {
            const int corner = square / 2 * 8 + square % 2 * 2;
            keep_in_square(tile.ranks + corner, kept + corner);
        }
    } else if constexpr (IN_TILES) {
        const u32 mask = keep_in_tile<RANKS_ARE_SHORT>(tile);
#pragma unroll
        for (int i = 0; i < 16; ++i) kept[i] = mask >> i & 1;
    } else {
#pragma unroll
        for (int i = 0; i < 16; i += 4) (LIKE_CUSPARSELT ? keep_largest_sum : keep_in_strip)(tile.ranks + i, kept + i);
    }
}

// Left alone, the rare wide searches would take so many registers that too few loads were in flight.
constexpr int CTAS_PER_SM = HAS_SCORES || IN_PAIRS ? 4 : IN_TILES ? 5 : 8;

extern "C" __global__ void __launch_bounds__(THREADS, CTAS_PER_SM)
    prune(const Weight::Bits* weights, const Score::Bits* scores, Weight::Bits* out, u64* first_nan, Shape shape,
          Strides weight_strides, Strides score_strides, Strides out_strides) {
    constexpr u32 THREADS_ACROSS = CTA_COLUMNS / RUN;
    const u32 ctas_across = (shape.k + CTA_COLUMNS - 1) / CTA_COLUMNS;
    const u32 top = blockIdx.x / ctas_across * CTA_ROWS + threadIdx.x / THREADS_ACROSS * 4;
    const u32 left = blockIdx.x % ctas_across * CTA_COLUMNS + threadIdx.x % THREADS_ACROSS * RUN;
    if (top >= shape.n || left >= shape.k || batch_index() >= shape.batches) return;

    // Past the edge, a strip holds entries that lose to every real one, and a tile holds zeros.
    Band<Weight> band{top, left};
    Band<Score> score_band{top, left};
    band.load(weights, shape, weight_strides);
    if (HAS_SCORES) score_band.load(scores, shape, score_strides, IN_TILES ? 0 : Score::MINUS_INFINITY);

    const auto weight_at = [&](int row, int column) { return Weight::to_float(band.runs[row][column]); };
    const auto rank_at = [&](int row, int column) {
        if (HAS_SCORES) return Score::to_float(score_band.runs[row][column]);
        if (!LIKE_CUSPARSELT) return fabsf(weight_at(row, column));
        const float rank = narrowed(fabsf(weight_at(row, column)), Weight{});
        return IN_TILES && !IN_PAIRS ? fminf(rank, __uint_as_float(0x7f800000)) : rank;  // the search takes no NaN
    };

    // Magnitudes sum to NaN only if one of them is NaN.
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * RUN; ++i) {
        sums[i / RUN] += fabsf(weight_at(i / RUN, i % RUN));
        if (HAS_SCORES) sums[i / RUN] += fabsf(rank_at(i / RUN, i % RUN));
    }
    if (!LIKE_CUSPARSELT && isnan(sums[0] + sums[1] + sums[2] + sums[3])) {
        int first = 0;
#pragma unroll
        for (int i = 4 * RUN - 1; i >= 0; --i) {
            if (isnan(weight_at(i / RUN, i % RUN)) || isnan(rank_at(i / RUN, i % RUN))) first = i;
        }
        return report_fault<Faults::LOCATE>(first_nan, shape, top + first / RUN, left + first % RUN);
    }

#pragma unroll
    for (int side = 0; side < 2; ++side) {
        Tile tile;
#pragma unroll
        for (int i = 0; i < 16; ++i) tile.ranks[i] = rank_at(i / 4, 4 * side + i % 4);

        bool kept[16];
        choose(tile, kept);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            if (!kept[i]) band.runs[i / 4].clear(4 * side + i % 4);
        }
    }
    band.store(out, shape, out_strides);
}
