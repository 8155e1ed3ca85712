// Elements of 8 or 32 bits are stored straight from the registers.

// Of 32-bit elements, a warp writes whole sectors whichever operand is inner.
INLINE void store_directly(const Params& p, const Output& out, const Pairs& pairs, TileCoord coord, u32 warpgroup) {
    const Place first = first_place(warpgroup);
    const u32 a = coord.a + first.a, b = coord.b + first.b;
    const i64 stride_a = p.a_is_inner ? p.stride_inner : p.stride_outer;
    const i64 stride_b = p.a_is_inner ? p.stride_outer : p.stride_inner;
    const int rows_left = (p.a_is_inner ? p.size_inner : outer_end(p, coord)) - a;
    const int columns_left = (p.a_is_inner ? outer_end(p, coord) : p.size_inner) - b;
    OutputElement* const start = out.at(p, coord.batch, 0, 0) + a * stride_a + b * stride_b;
    if (is_aligned(p) && !p.a_is_inner) {
#pragma unroll
        for (u32 pair = 0; pair < PAIRS; ++pair) {
            const auto [row, column] = place_of(pair);
            const bool is_inside = int(row) < rows_left && int(column) < columns_left;
            store_global_if(is_inside, start + row * stride_a + column, pairs[pair]);
        }
    } else {
#pragma unroll
        for (u32 pair = 0; pair < PAIRS; ++pair) {
            const auto [row, column] = place_of(pair);
            OutputElement* const low = start + row * stride_a + column * stride_b;
            const int left = int(row) < rows_left ? columns_left - column : 0;
            store_global_if(left > 0, low, OutputElement(pairs[pair]));
            store_global_if(left > 1, low + stride_b, OutputElement(high_element(pairs[pair])));
        }
    }
}
