// Copies strided arrays, 16 bytes to an access wherever they allow it. The constants in capitals, `Element` and `Copy`
// come from the Python module beside this file.
//
// A copy is a batch of matrices, whose columns are the target's nearest dimension. A piece is 16 bytes of neighbouring
// elements.

constexpr u32 PIECE = 16 / sizeof(Element), WORD = 4 / sizeof(Element), ELEMENT_BITS = 8 * sizeof(Element);
constexpr u32 SQUARE = 8 * PIECE;  // the side of a tile that is transposed: 128 bytes

struct alignas(16) Piece {
    u32 words[4];
};

// `count` elements, `stride` apart. The count may be more than a piece, or less than one element.
struct Run {
    Element* first;
    i64 stride;
    int count;

    __device__ u64 address() const { return reinterpret_cast<u64>(first); }
};

// The addresses that may be read. A word may take in the gaps between rows, but never reaches outside the array.
struct Extent {
    u64 start, end;
};

__device__ __noinline__ Piece gather(Run run) {
    Piece piece{};
#pragma unroll
    for (int i = 0; i < int(PIECE); ++i)
        if (i < run.count) piece.words[i / WORD] |= u32(run.first[i * run.stride]) << i % WORD * ELEMENT_BITS;
    return piece;
}

__device__ __noinline__ void scatter(Run run, Piece piece) {
#pragma unroll
    for (int i = 0; i < int(PIECE); ++i)
        if (i < run.count) run.first[i * run.stride] = Element(piece.words[i / WORD] >> i % WORD * ELEMENT_BITS);
}

// The 16 bytes that start `offset` bytes into `low`.
INLINE Piece shifted(const Piece& low, const Piece& high, u32 offset) {
    u32 words[8];
#pragma unroll
    for (u32 i = 0; i < 4; ++i) words[i] = low.words[i], words[4 + i] = high.words[i];
#pragma unroll
    for (u32 i = 0; i < 6; ++i) words[i] = offset & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (u32 i = 0; i < 5; ++i) words[i] = offset & 4 ? words[i + 1] : words[i];
    Piece piece;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) piece.words[i] = __funnelshift_r(words[i], words[i + 1], offset % 4 * 8);
    return piece;
}

// A misaligned piece is cut from the two aligned ones that hold it; the next thread's first is the same, so L1 serves
// it. All of a thread's loads go out before it uses any.
template <u32 COUNT, typename RunOf> INLINE void load(Piece (&pieces)[COUNT], Extent extent, RunOf run_of) {
    Piece low[COUNT] = {}, high[COUNT] = {};
    bool is_whole[COUNT];
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
        const Run run = run_of(i);
        const u64 offset = run.address() % 16, start = run.address() - offset;
        is_whole[i] = run.count > 0 && run.stride == 1 && start >= extent.start && start + 32 <= extent.end;
        const Piece* aligned = reinterpret_cast<const Piece*>(reinterpret_cast<const char*>(run.first) - offset);
        if (is_whole[i]) low[i] = aligned[0];
        if (is_whole[i] && offset) high[i] = aligned[1];
    }
#pragma unroll
    for (u32 i = 0; i < COUNT; ++i) {
        const Run run = run_of(i);
        pieces[i] = shifted(low[i], high[i], run.address() % 16);
        if (run.count > 0 && !is_whole[i]) pieces[i] = gather(run);
    }
}

INLINE void store(Run run, const Piece& piece) {
    if (run.count >= int(PIECE) && run.stride == 1 && run.address() % 16 == 0) *reinterpret_cast<Piece*>(run.first) = piece;
    else if (run.count > 0) scatter(run, piece);
}

// One matrix of a copy.
struct Matrix {
    const Copy& copy;
    Element *source, *target;
    Extent extent;

    __device__ Element* source_at(u32 row, u32 column) const {
        return source + row * copy.source_row_stride + column * copy.source_column_stride;
    }

    __device__ Run source_across(u32 row, u32 column) const {
        return {source_at(row, column), copy.source_column_stride, row < copy.rows ? int(copy.columns - column) : 0};
    }

    __device__ Run source_down(u32 row, u32 column) const {
        return {source_at(row, column), copy.source_row_stride, column < copy.columns ? int(copy.rows - row) : 0};
    }

    __device__ Run target_across(u32 row, u32 column) const {
        return {target + row * copy.target_row_stride + column * copy.target_column_stride, copy.target_column_stride,
                row < copy.rows ? int(copy.target_columns - column) : 0};
    }
};

// A tile of THREADS * PIECES_EACH pieces, of which a row has 2^width_log2.
INLINE void copy_rows(const Matrix& matrix, u32 tile_row, u32 tile_column) {
    const u32 width_log2 = matrix.copy.width_log2;
    const auto place = [&](u32 i) { return threadIdx.x + i * THREADS; };
    const auto row = [&](u32 i) { return tile_row * (THREADS * PIECES_EACH >> width_log2) + (place(i) >> width_log2); };
    const auto column = [&](u32 i) { return ((tile_column << width_log2) + place(i) % (1u << width_log2)) * PIECE; };
    Piece pieces[PIECES_EACH];
    load(pieces, matrix.extent, [&](u32 i) { return matrix.source_across(row(i), column(i)); });
#pragma unroll
    for (u32 i = 0; i < PIECES_EACH; ++i) store(matrix.target_across(row(i), column(i)), pieces[i]);
}

// The source's columns go into shared memory as lines of 8 pieces. A thread then takes one word from each of PIECE
// lines, and turns them into WORD pieces of the target. The swizzle spreads both steps over all the banks.
INLINE void transpose(const Matrix& matrix, u32 tile_row, u32 tile_column) {
    constexpr u32 LINES_AT_ONCE = THREADS / 8, LOADS = SQUARE / LINES_AT_ONCE;
    static_assert(LINES_AT_ONCE == 32, "a thread for each piece across and each word down");
    __shared__ Piece lines[SQUARE][8];
    const u32 first_row = tile_row * SQUARE, first_column = tile_column * SQUARE;
    const u32 near = threadIdx.x % 8, far = threadIdx.x / 8;

    Piece pieces[LOADS];
    const auto line = [&](u32 i) { return far + i * LINES_AT_ONCE; };
    load(pieces, matrix.extent, [&](u32 i) { return matrix.source_down(first_row + near * PIECE, first_column + line(i)); });
#pragma unroll
    for (u32 i = 0; i < LOADS; ++i) lines[line(i)][near ^ line(i) / PIECE] = pieces[i];
    __syncthreads();

    u32 words[PIECE];
#pragma unroll
    for (u32 i = 0; i < PIECE; ++i) words[i] = lines[near * PIECE + i][far / 4 ^ near].words[far % 4];
    __syncthreads();  // the next tile may now overwrite the lines
#pragma unroll
    for (u32 row = 0; row < WORD; ++row) {
        Piece piece{};
#pragma unroll
        for (u32 i = 0; i < PIECE; ++i)
            piece.words[i / WORD] |= u32(Element(words[i] >> row * ELEMENT_BITS)) << i % WORD * ELEMENT_BITS;
        store(matrix.target_across(first_row + far * WORD + row, first_column + near * PIECE), piece);
    }
}

INLINE void copy_tile(const Copy& copy, Element* source, Element* target, u32 tile) {
    const u64 address = reinterpret_cast<u64>(source);
    Matrix matrix{copy, source, target, {address + copy.start_bytes, address + copy.end_bytes}};
    const u32 tile_column = tile % copy.tiles_across, band = tile / copy.tiles_across;
    u32 tile_row = band;
    if (copy.batch_dims > 0) {
        tile_row = band % copy.tiles_down;
        u32 batch = band / copy.tiles_down;
#pragma unroll 1
        for (u32 dim = 0; dim < copy.batch_dims; ++dim) {
            matrix.source += batch % copy.batch_sizes[dim] * copy.source_batch_strides[dim];
            matrix.target += batch % copy.batch_sizes[dim] * copy.target_batch_strides[dim];
            batch /= copy.batch_sizes[dim];
        }
    }
    if (copy.transposes) transpose(matrix, tile_row, tile_column);
    else copy_rows(matrix, tile_row, tile_column);
}

// Two copies share a launch, so that both inputs of a product pay for one. The second may have no tiles.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    ENTRY(Element* source_0, Element* target_0, Element* source_1, Element* target_1, const __grid_constant__ Copies both) {
#if __CUDA_ARCH__ >= 900
    let_next_kernel_start();
    wait_for_earlier_kernels();
#endif
    const u32 split = both.copies[0].tiles;
    for (u32 tile = blockIdx.x; tile < split + both.copies[1].tiles; tile += gridDim.x) {
        const bool second = tile >= split;
        copy_tile(both.copies[second], second ? source_1 : source_0, second ? target_1 : target_0, tile - second * split);
    }
}
