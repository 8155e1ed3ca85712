// Which tiles, and which part of k, fall to this CTA.
//
// A unit is the work of one cluster: a tile, or the two neighbouring tiles of a pair that shares an operand. Clusters
// take units in turn until none is left. With split-K, the CTAs of a cluster divide one tile's k between them.

enum Share : u32 { SHARE_NONE, SHARE_A, SHARE_B };

constexpr u32 CONSUMER_WARPS = 4 * WARPGROUPS;
constexpr u32 CONSUMER_THREADS = 128 * WARPGROUPS;
constexpr u32 SENDER_WARP = CONSUMER_WARPS + 2;  // after the two producers'

// A true division takes over a hundred cycles, and a kernel's first load would wait for several.
INLINE u32 operator/(u32 dividend, Divisor by) { return __umulhi(2 * dividend, by.multiplier) >> by.shift; }

struct Corner {
    u32 a, b, batch;
};

struct Steps {
    u32 begin, end;
};

// Units are numbered in bands of `group` along B, so that those running together share rows in L2. Every other band
// runs backwards along A, and so starts on the rows that the last one left there.
INLINE Corner corner_of(const Params& p, u32 unit) {
    const u32 batch = GENERAL ? unit / p.by_matrix : 0;
    unit -= batch * p.units_a * p.units_b;
    const u32 band = unit / p.by_band, first_b = band * p.group, within = unit - first_b * p.units_a;
    const u32 width = min(p.group, p.units_b - first_b);
    u32 a = width == p.group ? within / p.by_group : within / p.by_last_group, b = first_b + within - a * width;
    if (band % 2) a = p.units_a - 1 - a;
    if (p.share == SHARE_B) a = 2 * a + cluster_rank();
    if (p.share == SHARE_A) b = 2 * b + cluster_rank();
    // TMA takes several times longer over a row that is out of bounds than over a real one. So an edge tile moves back
    // inside the matrix, and writes some of its neighbour's results again, with the same bits. The host turns
    // this off when there is a c, which may be the output.
    return {min(a * TILE_A, p.last_corner_a), min(b * TILE_B, p.last_corner_b), batch};
}

// This cluster's.
INLINE u32 last_unit(const Params& p) {
    const u32 unit = p.last_wave + cluster_index();
    return unit < p.units ? unit : unit - cluster_count();
}

// Only the last step of k can fall short.
INLINE u32 blocks_in_step(const Params& p, u32 step) {
    static_assert(BLOCKS <= 2);
    return BLOCKS == 2 && 2 * step + 1 < p.blocks ? 2 : 1;
}

// Never empty: the host keeps `split` at or below `steps`.
INLINE Steps own_steps(const Params& p) {
    const u32 rank = p.split > 1 ? cluster_rank() : 0;
    return {p.steps * rank / p.by_split, p.steps * (rank + 1) / p.by_split};
}
