// These are the words that every scheduler uses.
//
// A unit is the work of one cluster: a tile, or the neighbouring tiles of CTAs that share operands by multicast.

extern __shared__ __align__(1024) unsigned char shared[];

// Where a tile starts, in rows of A and of B, and in which matrix of the batch.
struct TileCoord {
    u32 a, b, batch;
#if GROUPED
    u32 end_row;  // of x, in the group, which is what `batch` counts

    INLINE u32 first_row() const { return GROUPS_ON_A ? a : b; }
#endif
};

// A range of k. A step is the BLOCKS blocks that fill one stage.
struct Steps {
    u32 begin, end;
};

// A true division takes over a hundred cycles, and a kernel's first load would wait for several.
INLINE u32 operator/(u32 dividend, Divisor by) { return __umulhi(2 * dividend, by.multiplier) >> by.shift; }

INLINE bool multicasts(const Params& p) { return p.unit_tiles > 1; }

// A unit is `unit_a` tiles along A, which share B, by `unit_b` along B, which share A. Ranks run along A first.
struct PlaceInUnit {
    u32 a, b;

    INLINE PlaceInUnit(const Params& p, u32 rank) : b(multicasts(p) ? rank / p.by_unit_a : 0) {
        a = multicasts(p) ? rank - b * p.unit_a : 0;
    }
};

// With split-K, a cluster has one tile, and its CTAs divide that tile's k. The host keeps `split` at or below `steps`.
INLINE Steps own_steps(const Params& p) {
    const u32 rank = p.split > 1 ? cluster_rank() : 0;
    return {p.steps * rank / p.by_split, p.steps * (rank + 1) / p.by_split};
}

// Only the last step of k can fall short.
INLINE u32 blocks_in_step(const Params& p, u32 step) {
    static_assert(BLOCKS <= 2);
    return BLOCKS == 2 && 2 * step + 1 < p.blocks ? 2 : 1;
}
