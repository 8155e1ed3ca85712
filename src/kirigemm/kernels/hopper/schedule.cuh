// Which tiles, and which part of k, fall to this CTA.
//
// A unit is the work of one cluster: a tile, or the two neighbouring tiles of a pair that shares an operand. Clusters
// take units in turn until none is left. With split-K, the CTAs of a cluster divide one tile's k between them.

enum Share : u32 { SHARE_NONE, SHARE_A, SHARE_B };

constexpr u32 CONSUMER_WARPS = 4 * WARPGROUPS;
constexpr u32 CONSUMER_THREADS = 128 * WARPGROUPS;

struct Corner {
    u32 a, b, batch;
};

struct Steps {
    u32 begin, end;
};

// Units are numbered in bands of `group` along B, so that those running together share rows in L2. Every other band
// runs backwards along A, and so starts on the rows that the last one left there.
INLINE Corner corner_of(const Params& p, u32 unit) {
    u32 batch = 0;
    if (const u32 each = p.units_a * p.units_b; GENERAL && unit >= each) batch = unit / each, unit %= each;
    const u32 band = unit / (p.group * p.units_a), within = unit % (p.group * p.units_a);
    const u32 width = min(p.group, p.units_b - band * p.group);
    u32 a = within / width, b = band * p.group + within % width;
    if (band % 2) a = p.units_a - 1 - a;
    if (p.share == SHARE_B) a = 2 * a + cluster_rank();
    if (p.share == SHARE_A) b = 2 * b + cluster_rank();
    // TMA takes several times longer over a row that is out of bounds than over a real one. So an edge tile moves back
    // inside the matrix, and writes some of its neighbour's results again, with the same bits. The host turns
    // this off when there is a c, which may be the output.
    return {min(a * TILE_A, p.last_corner_a), min(b * TILE_B, p.last_corner_b), batch};
}

// Only the last step of k can fall short.
INLINE u32 blocks_in_step(const Params& p, u32 step) {
    static_assert(BLOCKS <= 2);
    return BLOCKS == 2 && 2 * step + 1 < p.blocks ? 2 : 1;
}

// Never empty: the host keeps `split` at or below `steps`.
INLINE Steps own_steps(const Params& p) {
    if (p.split == 1) return {0, p.steps};
    return {p.steps * cluster_rank() / p.split, p.steps * (cluster_rank() + 1) / p.split};
}
