// A raster puts the tiles in order, where the host knows every size.

// Units are numbered in raster groups, which are `raster_width` wide along B, so that those running together share rows
// in L2. Every other one runs backwards along A, and so starts on the rows that the last one left there.
INLINE TileCoord coord_of(const Params& p, u32 unit, u32 rank = cluster_rank()) {
    const u32 batch = GENERAL ? unit / p.by_matrix : 0;
    unit -= batch * p.units_a * p.units_b;
    const u32 raster = unit / p.by_raster, first_b = raster * p.raster_width, within = unit - first_b * p.units_a;
    const u32 width = min(p.raster_width, p.units_b - first_b);
    u32 a = width == p.raster_width ? within / p.by_width : within / p.by_last_width, b = first_b + within - a * width;
    if (raster % 2) a = p.units_a - 1 - a;
    const PlaceInUnit own(p, rank);
    a = a * p.unit_a + own.a, b = b * p.unit_b + own.b;
    // TMA takes several times longer over a row that is out of bounds than over a real one. So an edge tile moves back
    // inside the matrix, and writes some of its neighbour's results again, with the same bits. The host turns
    // this off when there is a c, which may be the output.
    return {min(a * TILE_A, p.last_coord_a), min(b * TILE_B, p.last_coord_b), batch};
}

// Gives the end of the output's lines that a tile may write.
INLINE u32 outer_end(const Params& p, TileCoord) { return p.size_outer; }
