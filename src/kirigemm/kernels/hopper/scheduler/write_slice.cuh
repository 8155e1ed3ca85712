// A slice's sums lie in the workspace as a whole tile, in lines that run as the output's do.

// Lines outside the output are left out, since a narrow output would fill only a few.
INLINE void write_slice(const Params& p, Sum* workspace, const Work& work, const Accumulators& acc, u32 warpgroup) {
    const u32 cta = (work.item - p.whole_units) * p.unit_tiles + cluster_rank();
    const auto [first_a, first_b] = first_place(warpgroup);
    Sum* const first =
        workspace + cta * (TILE_A * TILE_B) + (p.a_is_inner ? first_b * TILE_A + first_a : first_a * TILE_B + first_b);
    const int lines = p.size_outer - (p.a_is_inner ? first_b : first_a);
    struct alignas(8) Two {
        Sum low, high;
    };
    const auto for_each_pair = [&](auto write) {
#pragma unroll
        for (u32 pair = 0; pair < PAIRS; ++pair) {
            const Sum* sums = acc[pair / PAIRS_PER_SLAB] + pair % PAIRS_PER_SLAB * 2;
            write(place_of(pair).a, place_of(pair).b, Two{sums[0], sums[1]});
        }
    };
    if (p.a_is_inner)
        for_each_pair([&](int a, int b, Two two) {
            store_global_if(b < lines, first + b * TILE_A + a, two.low);
            store_global_if(b < lines, first + (b + 1) * TILE_A + a, two.high);
        });
    else
        for_each_pair([&](int a, int b, Two two) { store_global_if(a < lines, first + a * TILE_B + b, two); });
}
