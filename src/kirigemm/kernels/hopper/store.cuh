// The way out for elements of 16 bits: in rounds of one slab by ROUND columns, through swizzled buffers that the
// warpgroup owns.

constexpr u32 ROUNDS_PER_SLAB = TILE_B / ROUND, ROUNDS = SLABS * ROUNDS_PER_SLAB;
constexpr u32 MATRICES = ROUND == 8 ? 2 : 4;  // of 8 x 8 elements, in one stmatrix

// Where TMA expects an element, in a box whose lines are `line` elements long and swizzled at that width.
INLINE u32 swizzled(u32 line, u32 inner, u32 outer) {
    const u32 offset = (outer * line + inner) * 2;
    return offset ^ (offset / 128 & (line / 8 - 1)) * 16;
}

// The line of a matrix that this thread addresses in a round's first stmatrix.
INLINE u32 first_matrix_line(bool a_is_inner) {
    const u32 matrix = threadIdx.x / 8 % MATRICES, line = threadIdx.x % 8;
    const u32 a = threadIdx.x % 128 / 32 * 16 + matrix % 2 * 8, b = matrix / 2 * 8;
    return a_is_inner ? swizzled(SLAB_ROWS, a, b + line) : swizzled(ROUND, b, a + line);
}

// A warpgroup's finished tile, on its way out. With DEFER_STORES it waits in registers, and leaves a round at a time
// between the multiplies of the next tile. Without, it leaves at once.
struct TileWriter {
    const Params& p;
    const Output out;
    const u32 smem, warpgroup;
    Pairs held;
    Corner corner;
    u32 next_round = ROUNDS, next_buffer = 0;

    INLINE void take(const Accumulators& acc, Corner tile, TableSlot& slot) {
        finish_tile(p, out.epilogue, slot, acc, tile, warpgroup, held);
        corner = tile;
        next_round = 0;
    }

    INLINE bool pending() const { return next_round < ROUNDS; }

    INLINE void store_round() {
        const bool leader = threadIdx.x % 128 == 0;
        const u32 buffer = smem + STAGING_OFFSET + (warpgroup * BUFFERS + next_buffer) * BUFFER_BYTES;
        if (++next_buffer == BUFFERS) next_buffer = 0;
        const u32 line = buffer + first_matrix_line(p.a_is_inner);
        if (leader) tma_wait_for_reads<BUFFERS - 1>();
        sync_warpgroup();
        // Registers can be indexed only by constants, so this part is spelled out for each round, in a way that the
        // compiler cannot fold back into an index.
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round)
            if (round == opaque(next_round)) fill(line, round);
        fence_async_proxy();
        sync_warpgroup();
        if (!is_aligned(p)) copy_out(buffer, next_round);
        else if (leader) send(buffer, next_round);
        ++next_round;
    }

    INLINE void store_pending() {
#pragma unroll 1
        while (pending()) store_round();
    }

    // Nothing hides the last tile's stores. But the ring is now free, so no round has to wait for a buffer.
    INLINE void store_last_tile() {
        constexpr u32 BATCH = 4;  // rounds between barriers, one for each warp to send
        const u32 buffers = smem + RING_OFFSET + warpgroup * ROUNDS * BUFFER_BYTES;
        const u32 line = buffers + first_matrix_line(p.a_is_inner);
        sync_threads(1, CONSUMER_THREADS);
#pragma unroll
        for (u32 first = 0; first < ROUNDS; first += BATCH) {
#pragma unroll
            for (u32 round = first; round < first + BATCH; ++round)
                if (round < ROUNDS) fill(line + round * BUFFER_BYTES, round);
            fence_async_proxy();
            sync_warpgroup();
            const u32 own = first + threadIdx.x / 32 % 4;
            if (is_aligned(p) && own < ROUNDS && threadIdx.x % 32 == 0) send(buffers + own * BUFFER_BYTES, own);
        }
#pragma unroll 1
        for (u32 round = 0; !is_aligned(p) && round < ROUNDS; ++round) copy_out(buffers + round * BUFFER_BYTES, round);
        tma_wait_for_reads<0>();  // shared memory must outlive the stores that read it
    }

    INLINE void sync_warpgroup() const { sync_threads(2 + warpgroup, 128); }

    // A step across lines keeps the swizzle as it is; a step along a line passes through its exclusive or.
    INLINE void fill(u32 first_line, u32 round) const {
#pragma unroll
        for (u32 column = 0; column < ROUND; column += 4 * MATRICES) {
            const u32 line = p.a_is_inner ? first_line + column * SLAB_ROWS * 2 : first_line ^ column * 2;
            u32 words[MATRICES];
#pragma unroll
            for (u32 i = 0; i < MATRICES; ++i) words[i] = held[(round * ROUND + column) / 4 + i];
            store_matrices<MATRICES>(line, words, p.a_is_inner);
        }
    }

    INLINE Place corner_of_round(u32 round) const {
        return {corner.a + (warpgroup * SLABS + round / ROUNDS_PER_SLAB) * SLAB_ROWS,
                corner.b + round % ROUNDS_PER_SLAB * ROUND};
    }

    INLINE void send(u32 buffer, u32 round) const {
        const auto [a, b] = corner_of_round(round);
        const u32 inner = p.a_is_inner ? a : b, outer = p.a_is_inner ? b : a;
        if (inner < p.size_inner && outer < p.size_outer)
            tma_store(out.map, {inner, outer, batch_offset(p.batches, p.out_planes, GENERAL ? corner.batch : 0)}, buffer);
        tma_commit();  // even an empty group, since buffers are reused by counting groups
    }

    // For an output whose address or strides TMA cannot take. A thread keeps its place along a line.
    INLINE void copy_out(u32 buffer, u32 round) const {
        constexpr u32 EACH = SLAB_ROWS * ROUND / 128, AT_ONCE = EACH < 8 ? EACH : 8;
        const auto [a, b] = corner_of_round(round);
        const u32 line = p.a_is_inner ? SLAB_ROWS : ROUND, step = p.a_is_inner ? 128 / SLAB_ROWS : 128 / ROUND;
        const u32 thread = threadIdx.x % 128, inner = (p.a_is_inner ? a : b) + (thread & (line - 1));
        const u32 outer = p.a_is_inner ? b + thread / SLAB_ROWS : a + thread / ROUND;
        int lines_left = inner < p.size_inner ? p.size_outer - outer : 0;
        OutputElement* to = out.at(p, corner.batch, inner, outer);
#pragma unroll 1
        for (u32 first = 0; first < EACH; first += AT_ONCE) {
            u16 elements[AT_ONCE];
#pragma unroll
            for (u32 i = 0; i < AT_ONCE; ++i)
                elements[i] = load_shared_u16(buffer + first * 256 + swizzled(line, thread + 128 * i, 0));
#pragma unroll
            for (u32 i = 0; i < AT_ONCE; ++i, lines_left -= step, to += step * p.stride_outer)
                if (lines_left > 0) *to = elements[i];
        }
    }
};
