// For the grouped scheduler, x's rows are divided into groups, each with a weight of its own, at ends that only the
// device knows. A group's rows are cut into spans as wide as a unit, and clusters take units in turn as in the
// persistent scheduler. A CTA whose tile lies past its group's end still loads its share, and stores nothing.
// `units_a` and `last_coord_a` count along the weight, even where GROUPS_ON_A makes that B.

#define SCHEDULER_PARAMETERS , const void *ends, const char *x, const int *x_rows
#define ROWS_OF_X {x, x_rows}
#define WORKSPACE nullptr

// Each CTA works these out for itself when it starts. Entries are filled as far as a search can reach.
struct GroupTable {
    u32 row_ends[MAX_GROUPS], span_ends[MAX_GROUPS], rows, spans;
};

INLINE GroupTable& group_table() { return *reinterpret_cast<GroupTable*>(shared + SCHEDULER_OFFSET); }

// Combines `total` with the values of the earlier lanes, and then brings `total` up to date with those of all.
template <typename Combine> INLINE u32 of_earlier_lanes(u32 value, u32& total, Combine combine) {
    const u32 lane = threadIdx.x % 32, before = total;
#pragma unroll
    for (u32 distance = 1; distance < 32; distance *= 2) {
        const u32 earlier = __shfl_up_sync(~0u, value, distance);
        if (lane >= distance) value = combine(value, earlier);
    }
    total = combine(before, __shfl_sync(~0u, value, 31));
    return combine(before, __shfl_up_sync(~0u, value, 1) * (lane > 0));
}

// One warp does this. An end is held between the one before it and the last row, so none can lead outside.
INLINE void fill_group_table(const Params& p, const void* ends) {
    constexpr u32 EACH = 8;
    GroupTable& table = group_table();
    if (!p.ends_are_older) wait_for_earlier_kernels();
    u32 all_rows = 0, all_spans = 0, start = 0;
#pragma unroll 1
    do {
        const u32 first = start + threadIdx.x % 32 * EACH;
        i64 given[EACH];
        const auto load = [&](const auto* typed) {
#pragma unroll
            for (u32 i = 0; i < EACH; ++i) given[i] = first + i < p.groups ? typed[(first + i) * p.ends_stride] : 0;
        };
        if (p.ends_are_wide) load(static_cast<const i64*>(ends));
        else load(static_cast<const int*>(ends));

        u32 row_ends[EACH], span_ends[EACH], end = 0, spans = 0;
#pragma unroll
        for (u32 i = 0; i < EACH; ++i) row_ends[i] = end = min(max(given[i], i64(end)), i64(p.size_outer));
        end = of_earlier_lanes(end, all_rows, [](u32 x, u32 y) { return max(x, y); });
#pragma unroll
        for (u32 i = 0; i < EACH; ++i) {
            row_ends[i] = max(row_ends[i], end);
            span_ends[i] = spans += row_ends[i] > end ? (row_ends[i] - end - 1) / p.by_span_rows + 1 : 0;
            end = row_ends[i];
        }
        spans = of_earlier_lanes(spans, all_spans, [](u32 x, u32 y) { return x + y; });
#pragma unroll
        for (u32 i = 0; i < EACH; ++i)
            table.row_ends[first + i] = row_ends[i], table.span_ends[first + i] = spans + span_ends[i];
    } while ((start += 32 * EACH) < 2 * p.first_search_stride);
    if (elect_one()) table.rows = all_rows, table.spans = all_spans;
}

struct Work {
    const Params& p;
    const Steps steps;
    const u32 units;
    u32 unit;

    INLINE explicit operator bool() const { return unit < units; }
    INLINE void advance() { unit += cluster_count(); }
    INLINE bool is_slice() const { return false; }
    INLINE bool is_last() const { return unit + cluster_count() >= units; }

    // Within a group, the spans of a raster group run side by side, so that each tile of the weight is read once.
    INLINE TileCoord coord() const {
        const GroupTable& table = group_table();
        const u32 span = unit / p.by_span;
        u32 group = 0;
#pragma unroll 1
        for (u32 stride = p.first_search_stride; stride > 0; stride /= 2)
            if (table.span_ends[group + stride - 1] <= span) group += stride;
        const u32 first_span = group ? table.span_ends[group - 1] : 0,
                  first_row = group ? table.row_ends[group - 1] : 0;
        const u32 in_group = unit - first_span * p.units_a, skipped = in_group / p.by_raster * p.raster_width;
        const u32 within = in_group - skipped * p.units_a;
        const u32 width = min(p.raster_width, table.span_ends[group] - first_span - skipped);  // 0 if there is no work
        const u32 along_w = within / max(width, 1u), along_x = skipped + within - along_w * width;
        const PlaceInUnit own(p, cluster_rank());
        const u32 a = ((GROUPS_ON_A ? along_x : along_w) * p.unit_a + own.a) * OUT_ROWS;
        const u32 b = ((GROUPS_ON_A ? along_w : along_x) * p.unit_b + own.b) * TILE_B, end = table.row_ends[group];
        if constexpr (GROUPS_ON_A) return {min(first_row + a, end), min(b, p.last_coord_a), group, end};
        else return {min(a, p.last_coord_a), min(first_row + b, end), group, end};
    }
};

struct Scheduler {
    const Params& p;
    const Steps steps = own_steps(p);
    const u32 units = group_table().spans * p.units_a;

    INLINE Work first() const { return {p, steps, units, cluster_index()}; }

    INLINE Work last() const {
        const u32 first = cluster_index(), later = first < units ? (units - 1 - first) / cluster_count() : 0;
        return {p, steps, units, first + later * cluster_count()};
    }
};

// Gives the end of the output's lines that a tile may write.
INLINE u32 outer_end(const Params&, TileCoord coord) { return coord.end_row; }

// Writes zeros to the rows past the last group. The grid's consumer warps take a row each in turn.
INLINE void clear_rest(const Params& p, OutputElement* out) {
    constexpr u32 WARPS = 4 * WARPGROUPS * WARPGROUPS_K, PIECE = 16 / sizeof(OutputElement);
    const u64 first = group_table().rows + u64(blockIdx.x) * WARPS + threadIdx.x / 32;
#pragma unroll 1
    for (u64 row = first; p.clears_rest && row < p.size_outer; row += u64(gridDim.x) * WARPS) {
        OutputElement* const line = out + row * p.stride_outer;
        const u32 width = p.out_aligned ? PIECE : 1;
#pragma unroll 1
        for (u32 inner = threadIdx.x % 32 * width; inner < p.size_inner; inner += 32 * width)
            if (p.out_aligned) *reinterpret_cast<uint4*>(line + inner) = {};
            else line[inner * p.stride_inner] = 0;
    }
}
