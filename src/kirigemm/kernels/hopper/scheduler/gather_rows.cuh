// Loads x's rows from wherever an index says, which TMA cannot do. Two warps take the producer's place.
//
// A few lanes share a line of 128 bytes, and each thread keeps the index of every row that it copies. Fetching those
// from another lane or from shared memory would queue behind wgmma's reads.

struct Rows {
    const char* elements;
    const int* index;
};

#if !GROUPED
struct RowGatherer {
    INLINE RowGatherer(const Params&, const char*, u32) {}
    INLINE void start(const int*, TileCoord) {}
    INLINE void copy(u32, u32) const {}
};
#else
struct RowGatherer {
    static constexpr u32 ROWS = GROUPS_ON_A ? TILE_A : TILE_B, OFFSET = GROUPS_ON_A * BLOCKS * B_BYTES;
    static constexpr u32 LANES = ROWS % 16 == 0 ? 4 : 8;
    static constexpr u32 PASS_ROWS = 64 / LANES, PASSES = ROWS / PASS_ROWS;
    static constexpr u32 LINES = BLOCKS * BLOCK_K * X_BYTES / 128;  // of a row, in a stage
    static_assert(ROWS % PASS_ROWS == 0);

    const Params& p;
    const char* const x;
    const u32 warp, row = (32 * warp + threadIdx.x % 32) / LANES;  // in each pass
    int rows_left;                                                 // in the group, from this thread's first
    u32 sources[PASSES];

    INLINE void start(const int* x_rows, TileCoord coord) {
        rows_left = coord.end_row - coord.first_row() - row;
#pragma unroll
        for (u32 i = 0; i < PASSES; ++i)
            sources[i] = x_rows[min(coord.first_row() + i * PASS_ROWS + row, coord.end_row - 1)];
    }

    // Rows past the group's end keep what they held, and what comes of them is never stored.
    INLINE void copy(u32 stage, u32 step) const {
        const u32 piece = threadIdx.x % LANES, to = stage + OFFSET + row * 128 + (piece ^ row % 8) * 16;
        const i64 step_bytes = i64(step) * (LINES * 128), left_bytes = p.x_row_bytes - step_bytes;
        const auto copy_rows = [&](auto size_at) {
#pragma unroll
            for (u32 i = 0; i < PASSES; ++i) {
                const char* const from = row_address(x + step_bytes + piece * 16, sources[i], p.x_pitch_bytes);
#pragma unroll
                for (u32 offset = 0; offset < LINES * 128; offset += LANES * 16)
                    copy_async_16_if(int(i * PASS_ROWS) < rows_left,
                                     (to ^ offset % 128) + (offset / 128 * ROWS + i * PASS_ROWS) * 128, from + offset,
                                     size_at(offset));
            }
        };
        // A size that is not a constant doubles the instructions.
        if (left_bytes >= LINES * 128) copy_rows([](u32) { return 16; });
        else copy_rows([&](u32 offset) { return min(max(int(left_bytes) - int(piece * 16 + offset), 0), 16); });
    }
};
#endif
