// Sums that have been added up from several CTAs are stored in quads. A quad is four neighbours on a line.

struct alignas(2 * sizeof(OutputPair)) Quad {
    OutputPair low, high;
};

// What the sums of one tile's quads need to become output.
struct QuadWriter {
    const Params& p;
    const Epilogue epilogue;
    const Tables<TILE_A, TILE_B>& tables;
    const TileCoord coord;
    const CElement* c;
    OutputElement* first;  // the tile's

    INLINE void store(u32 along, u32 across, const Sum (&sums)[4]) const {
        Real values[4];
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            const u32 a = p.a_is_inner ? along + i : across, b = p.a_is_inner ? across : along + i;
            values[i] =
                epilogue.finish(sums[i], tables.row(a), tables.column(b), epilogue.load_c(c, coord.a + a, coord.b + b));
        }
        const Quad quad{narrow(values[0], values[1]), narrow(values[2], values[3])};
        const int left = p.size_inner - (p.a_is_inner ? coord.a : coord.b) - along;
        OutputElement* const line = first + across * p.stride_outer;
        if (is_aligned(p)) {
            store_global_if(left > 0, line + along, quad);
        } else {
#pragma unroll 1
            for (int i = 0; i < 4 && i < left; ++i) {
                const OutputPair pair = i < 2 ? quad.low : quad.high;
                line[(along + i) * p.stride_inner] = i % 2 ? high_element(pair) : OutputElement(pair);
            }
        }
    }
};
