// Nothing hides the last tile's stores, but the stages are free by then. So the whole tile is laid out there in the
// output's own lines, and its threads store those. TMA takes longer to start, and cuts a line into boxes, whose partial
// sectors L2 is slow to write.

template <bool A_IS_INNER> struct LastTile {
    static constexpr u32 LENGTH = A_IS_INNER ? OUT_ROWS : TILE_B, LINES = A_IS_INNER ? TILE_B : OUT_ROWS;
    static constexpr u32 PITCH_BYTES = 2 * (A_IS_INNER ? LAST_PITCH_A : LAST_PITCH_B);

    const TileWriter& writer;
    const Params& p = writer.p;
    const u32 start = writer.buffers.smem + STAGES_OFFSET;

    INLINE void store() const {
        constexpr u32 LANES = LENGTH > 128 ? 32 : LENGTH > 64 ? 16 : LENGTH > 32 ? 8 : LENGTH > 16 ? 4 : 2;
        const TileCoord coord = writer.coord;
        const u32 inner = A_IS_INNER ? coord.a : coord.b, outer = A_IS_INNER ? coord.b : coord.a;
        const int lines = min(int(outer_end(p, coord) - outer), int(LINES));
        const int length = min(int(p.size_inner - inner), int(LENGTH));
        OutputElement* const corner = writer.out.at(p, GENERAL && !GROUPED ? coord.batch : 0, inner, outer);
        writer.wait_for_lent_stage();
        sync_threads(1, TILE_THREADS);  // every warp has finished with the stages
        lay_out_lines();
        sync_threads(1, TILE_THREADS);
        if (is_aligned(p)) {
            const int column = threadIdx.x % LANES * 8;
            return copy_out<LANES, 8>(corner, column < length ? lines : 0, column);
        }
#pragma unroll 1
        for (int column = threadIdx.x % 32; column < length; column += 32) copy_out<32, 1>(corner, lines, column);
    }

    static INLINE u32 offset(Place at) {
        return A_IS_INNER ? at.b * PITCH_BYTES + 2 * at.a : at.a * PITCH_BYTES + 2 * at.b;
    }

    INLINE void lay_out_lines() const {
        const auto [a, b] = first_matrix_place(A_IS_INNER);
        const u32 first = start + offset({writer.warpgroup * OUT_SLABS * SLAB_ROWS + a, b});
#pragma unroll
        for (u32 pair = 0; pair < PAIRS; pair += MATRICES) {
            u32 words[MATRICES];
#pragma unroll
            for (u32 i = 0; i < MATRICES; ++i) words[i] = writer.held[pair + i];
            store_matrices_if<MATRICES, A_IS_INNER>(true, first + offset(place_of(pair)), words);
        }
    }

    // LANES threads share a line. Each moves WIDTH elements of it, from `column` on.
    template <u32 LANES, u32 WIDTH> INLINE void copy_out(OutputElement* corner, int lines, int column) const {
        constexpr int STEP = TILE_THREADS / LANES, PASSES = (LINES - 1) / STEP + 1, AT_ONCE = PASSES < 4 ? PASSES : 4;
        const int line = threadIdx.x / LANES;
        const u32 first = start + line * PITCH_BYTES + 2 * column;
        OutputElement* to = corner + line * p.stride_outer + (WIDTH > 1 ? column : column * p.stride_inner);
        u32 from = first;
#pragma unroll 1
        for (int left = lines - line; left > 0; left -= AT_ONCE * STEP) {
            u32 words[AT_ONCE][4];
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i, from += STEP * PITCH_BYTES)
                if constexpr (WIDTH > 1) load_shared(words[i], i * STEP < left ? from : first);
                else words[i][0] = load_shared_u16(i * STEP < left ? from : first);
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i, to += STEP * p.stride_outer)
                if constexpr (WIDTH > 1) store_global_if(i * STEP < left, to, words[i]);
                else store_global_if(i * STEP < left, to, u16(words[i][0]));
        }
    }
};

INLINE void store_last_tile(const TileWriter& writer) {
    if (writer.p.a_is_inner) LastTile<true>{writer}.store();
    else LastTile<false>{writer}.store();
}
