// Nothing hides the last tile's stores, but the stages are free by then, so the whole tile passes through them.
//
// TMA moves a large tile sooner than threads do. But it takes longer to start, and it cuts a line into boxes, whose
// partial sectors L2 is slow to write. store.py says which tiles it takes.

template <bool A_IS_INNER> struct LastTile {
    static constexpr u32 LENGTH = A_IS_INNER ? OUT_ROWS : TILE_B, LINES = A_IS_INNER ? TILE_B : OUT_ROWS;
    static constexpr u32 PITCH_BYTES = 2 * (A_IS_INNER ? LAST_PITCH_A : LAST_PITCH_B);

    const TileWriter& writer;
    const Params& p = writer.p;
    const TileCoord coord = writer.coord;
    const u32 start = writer.buffers.smem + STAGES_OFFSET;

    INLINE void store() const {
        writer.wait_for_lent_stage();
        if ((A_IS_INNER ? LAST_BY_TMA_A : LAST_BY_TMA_B) && is_aligned(p)) store_by_tma();
        else store_by_threads();
    }

    INLINE void store_by_tma() const {
        constexpr u32 BATCH = 4;  // rounds between barriers, one for each warp to send
        const u32 buffers = start + writer.warpgroup * ROUNDS * BUFFER_BYTES;
        sync_threads(1, TILE_THREADS);  // every warp has finished with the stages
#pragma unroll
        for (u32 first = 0; first < ROUNDS; first += BATCH) {
            writer.fill_as<A_IS_INNER>(buffers + writer.first_line, BUFFER_BYTES,
                                       [&](u32 round) { return round / BATCH == first / BATCH; });
            fence_async_proxy();
            writer.sync_warpgroup();
            const u32 own = first + threadIdx.x / 32 % 4;
            if (own < ROUNDS && threadIdx.x % 32 == 0) {
                send(p, writer.out.map, place_of_round(coord, writer.warpgroup, own), depth_of(p, coord),
                     buffers + own * BUFFER_BYTES);
                tma_commit();
            }
        }
        tma_wait_for_reads<0>();
    }

    INLINE void store_by_threads() const {
        constexpr u32 LANES = LENGTH > 128 ? 32 : LENGTH > 64 ? 16 : LENGTH > 32 ? 8 : LENGTH > 16 ? 4 : 2;
        const u32 inner = A_IS_INNER ? coord.a : coord.b, outer = A_IS_INNER ? coord.b : coord.a;
        const int lines = min(int(outer_end(p, coord) - outer), int(LINES));
        const int length = min(int(p.size_inner - inner), int(LENGTH));
        OutputElement* const corner = writer.out.at(p, GENERAL && !GROUPED ? coord.batch : 0, inner, outer);
        sync_threads(1, TILE_THREADS);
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
                if constexpr (WIDTH > 1) store_past_l1_if(i * STEP < left, to, words[i]);
                else if (i * STEP < left) *to = words[i][0];
        }
    }
};

INLINE void store_last_tile(const TileWriter& writer) {
    if (writer.p.a_is_inner) LastTile<true>{writer}.store();
    else LastTile<false>{writer}.store();
}
