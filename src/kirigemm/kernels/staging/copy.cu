// Copies strided arrays, 16 bytes to an access wherever they allow it. The constants in capitals, `Element` and `Copy`
// come from the Python module beside this file.
//
// A copy is a batch of matrices, whose columns are the target's nearest dimension. A piece is 16 bytes of neighbouring
// elements.

constexpr u32 PIECE = 16 / sizeof(Element), WORD = 4 / sizeof(Element), ELEMENT_BITS = 8 * sizeof(Element);

struct alignas(16) Piece {
    u32 words[4];
};

// `present` runs, each `step` from the last, of `count` elements that are `stride` apart. Each run stands for the piece
// at its start. Either number may be more than is asked for, or less than 1.
struct Runs {
    Element* first;
    i64 stride, step;
    int count, present;

    __device__ Element* operator[](int run) const { return first + run * step; }
};

INLINE u64 address_of(const Element* element) { return reinterpret_cast<u64>(element); }

// The addresses that may be read. A word may take in the gaps between rows, but never reaches outside the array.
struct Extent {
    u64 start, end;
};

INLINE Piece gather(const Element* first, i64 stride, int count) {
    Piece piece{};
#pragma unroll
    for (int i = 0; i < int(PIECE); ++i)
        if (i < count) piece.words[i / WORD] |= u32(first[i * stride]) << i % WORD * ELEMENT_BITS;
    return piece;
}

__device__ __noinline__ void scatter(Element* first, i64 stride, int count, Piece piece) {
#pragma unroll
    for (int i = 0; i < int(PIECE); ++i)
        if (i < count) first[i * stride] = Element(piece.words[i / WORD] >> i % WORD * ELEMENT_BITS);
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
INLINE void load(Piece (&pieces)[PIECES_EACH], Runs runs, Extent extent) {
    const int present = runs.count < 1 ? 0 : runs.present < int(PIECES_EACH) ? runs.present : PIECES_EACH;
    const auto is_inside = [&](const Element* run) {
        const u64 start = address_of(run) / 16 * 16;
        return start >= extent.start && start + 32 <= extent.end;
    };
    if (present < 1 || (runs.stride == 1 && is_inside(runs[0]) && is_inside(runs[present - 1]))) {
        Piece low[PIECES_EACH] = {}, high[PIECES_EACH] = {};
#pragma unroll
        for (int i = 0; i < int(PIECES_EACH); ++i) {
            const u32 offset = address_of(runs[i]) % 16;
            const Piece* aligned = reinterpret_cast<const Piece*>(reinterpret_cast<const char*>(runs[i]) - offset);
            if (i < present) low[i] = aligned[0], high[i] = aligned[offset > 0];
        }
#pragma unroll
        for (int i = 0; i < int(PIECES_EACH); ++i) pieces[i] = shifted(low[i], high[i], address_of(runs[i]) % 16);
    } else {
#pragma unroll
        for (int i = 0; i < int(PIECES_EACH); ++i)
            pieces[i] = gather(runs[i], runs.stride, i < present ? runs.count : 0);
    }
}

template <int COUNT> INLINE void store(const Piece (&pieces)[COUNT], Runs runs) {
    if (runs.count >= int(PIECE) && runs.stride == 1 && address_of(runs[0]) % 16 == 0 && runs.step % PIECE == 0) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
            const u32* words = pieces[i].words;  // the compiler would split a plain assignment into four stores
            if (i < runs.present) __stwb(reinterpret_cast<uint4*>(runs[i]), {words[0], words[1], words[2], words[3]});
        }
    } else if (runs.count > 0) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i)
            if (i < runs.present) scatter(runs[i], runs.stride, runs.count, pieces[i]);
    }
}

// One matrix of a copy. Each function gives the runs that start at a place, and then at every 2^gap_log2 lines.
struct Matrix {
    const Copy& copy;
    Element *source, *target;
    Extent extent;

    static __device__ int lines_left(u32 lines, u32 line, u32 gap_log2) {
        return (int(lines - line - 1) >> gap_log2) + 1;
    }

    __device__ Element* source_at(u32 row, u32 column) const {
        return source + row * copy.source_row_stride + column * copy.source_column_stride;
    }

    __device__ Runs source_across(u32 row, u32 column, u32 gap_log2) const {
        return {source_at(row, column), copy.source_column_stride, copy.source_row_stride * (1 << gap_log2),
                int(copy.columns - column), lines_left(copy.rows, row, gap_log2)};
    }

    __device__ Runs source_down(u32 row, u32 column, u32 gap_log2) const {
        return {source_at(row, column), copy.source_row_stride, copy.source_column_stride * (1 << gap_log2),
                int(copy.rows - row), lines_left(copy.columns, column, gap_log2)};
    }

    __device__ Runs target_across(u32 row, u32 column, u32 gap_log2) const {
        Element* first = target + row * copy.target_row_stride + column * copy.target_column_stride;
        return {first, copy.target_column_stride, copy.target_row_stride * (1 << gap_log2),
                int(copy.target_columns - column), lines_left(copy.rows, row, gap_log2)};
    }
};

// A tile of THREADS * PIECES_EACH pieces, of which a row has 2^width_log2.
INLINE void copy_rows(const Matrix& matrix, u32 tile_row, u32 tile_column) {
    const u32 width_log2 = matrix.copy.width_log2, gap_log2 = THREADS_LOG2 - width_log2;
    const u32 row = (tile_row * PIECES_EACH << gap_log2) + (threadIdx.x >> width_log2);
    const u32 column = ((tile_column << width_log2) + threadIdx.x % (1u << width_log2)) * PIECE;
    Piece pieces[PIECES_EACH];
    load(pieces, matrix.source_across(row, column, gap_log2), matrix.extent);
    store(pieces, matrix.target_across(row, column, gap_log2));
}

// A tile of 8 pieces down by 128 columns, each of which goes into a line of shared memory. A thread then takes one word
// from each of PIECE lines, and turns them into WORD pieces of the target. The swizzle spreads both over all the banks.
INLINE void transpose(const Matrix& matrix, u32 tile_row, u32 tile_column) {
    constexpr u32 LINES_AT_ONCE = THREADS / 8, LINES = LINES_AT_ONCE * PIECES_EACH;
    static_assert(LINES_AT_ONCE == 32, "a thread for each of 8 pieces across and each word down");
    __shared__ Piece lines[LINES][8];
    const u32 first_row = tile_row * 8 * PIECE, first_column = tile_column * LINES;
    const u32 near = threadIdx.x % 8, far = threadIdx.x / 8;

    Piece pieces[PIECES_EACH];
    load(pieces, matrix.source_down(first_row + near * PIECE, first_column + far, THREADS_LOG2 - 3), matrix.extent);
#pragma unroll
    for (u32 i = 0; i < PIECES_EACH; ++i) {
        const u32 line = far + i * LINES_AT_ONCE;
        lines[line][near ^ line / PIECE % 8] = pieces[i];
    }
    __syncthreads();

#pragma unroll
    for (u32 square = 0; square < LINES / (8 * PIECE); ++square) {
        const u32 first_line = (8 * square + near) * PIECE;
        u32 words[PIECE];
#pragma unroll
        for (u32 i = 0; i < PIECE; ++i) words[i] = lines[first_line + i][far / 4 ^ near].words[far % 4];
        Piece rows[WORD] = {};
#pragma unroll
        for (u32 row = 0; row < WORD; ++row)
#pragma unroll
            for (u32 i = 0; i < PIECE; ++i)
                rows[row].words[i / WORD] |= u32(Element(words[i] >> row * ELEMENT_BITS)) << i % WORD * ELEMENT_BITS;
        store(rows, matrix.target_across(first_row + far * WORD, first_column + first_line, 0));
    }
    __syncthreads();  // the next tile may now overwrite the lines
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
#if __CUDA_ARCH__ >= 900
    wait_for_earlier_kernels();  // as late as can be, so that the work above may overlap their end
#endif
    if (copy.transposes) transpose(matrix, tile_row, tile_column);
    else copy_rows(matrix, tile_row, tile_column);
}

// Two copies share a launch, so that both inputs of a product pay for one. The second may have no tiles.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    ENTRY(Element* source_0, Element* target_0, Element* source_1, Element* target_1,
          const __grid_constant__ Copies both) {
#if __CUDA_ARCH__ >= 900
    let_next_kernel_start();
#endif
    const u32 split = both.copies[0].tiles;
    for (u32 tile = blockIdx.x; tile < split + both.copies[1].tiles; tile += gridDim.x) {
        const bool second = tile >= split;
        Element *source = second ? source_1 : source_0, *target = second ? target_1 : target_0;
        copy_tile(both.copies[second], source, target, tile - second * split);
    }
}
