// Moves a matrix of 16-bit elements between any strided layout and packed rows, or fills the strided one with zeros.
// TILE, THREADS, MAX_ROW_DIMS and the directions are defined by the Python module beside this file.

using Element = unsigned short;

struct Layout {
  long long rows, columns;
  long long column_stride;  // of the strided side; strides are in elements, and may be zero or negative
  long long pitch;          // the row stride of the packed side
  long long row_dims;       // a row's number runs over this many dimensions, innermost first
  long long row_sizes[MAX_ROW_DIMS], row_strides[MAX_ROW_DIMS];
  long long rows_are_nearer;  // neighbouring rows of the strided side lie closer than neighbouring columns
  long long direction;
};

long long row_offset(const Layout& layout, long long row) {
  long long offset = 0;
  for (int dim = 0; dim < layout.row_dims; ++dim) {
    offset += row % layout.row_sizes[dim] * layout.row_strides[dim];
    row /= layout.row_sizes[dim];
  }
  return offset;
}

// Shares a tile's elements among the threads, with a warp's lanes running down a column or along a row.
template <typename Visit>
void for_each_element(int rows, int columns, bool down_columns, Visit visit) {
#pragma unroll
  for (int step = 0; step < TILE * TILE / THREADS; ++step) {
    const int near = threadIdx.x % TILE, far = threadIdx.x / TILE + step * (THREADS / TILE);
    const int row = down_columns ? near : far, column = down_columns ? far : near;
    if (row < rows && column < columns) visit(row, column);
  }
}

int clipped(long long remaining) { return remaining < TILE ? int(remaining) : TILE; }

// One CTA moves one tile through shared memory, so that both sides are walked in their own order.
extern "C" __global__ void __launch_bounds__(THREADS)
    staging_copy(Element* __restrict__ strided, Element* __restrict__ packed, const __grid_constant__ Layout layout) {
  __shared__ Element tile[TILE][TILE + 2];  // padded to an odd count of banks, so that a column spreads over all
  __shared__ long long row_offsets[TILE];

  const long long tiles_across = (layout.columns + TILE - 1) / TILE;
  const long long first_row = blockIdx.x / tiles_across * TILE, first_column = blockIdx.x % tiles_across * TILE;
  const int rows = clipped(layout.rows - first_row), columns = clipped(layout.columns - first_column);
  if (int(threadIdx.x) < rows) row_offsets[threadIdx.x] = row_offset(layout, first_row + threadIdx.x);
  __syncthreads();

  const auto in_strided = [&](int row, int column) -> Element& {
    return strided[row_offsets[row] + (first_column + column) * layout.column_stride];
  };
  const auto in_packed = [&](int row, int column) -> Element& {
    return packed[(first_row + row) * layout.pitch + first_column + column];
  };
  const bool down = layout.rows_are_nearer;

  if (layout.direction == PACK) {
    for_each_element(rows, columns, down, [&](int row, int column) { tile[row][column] = in_strided(row, column); });
    __syncthreads();
    for_each_element(rows, columns, false, [&](int row, int column) { in_packed(row, column) = tile[row][column]; });
  } else if (layout.direction == UNPACK) {
    for_each_element(rows, columns, false, [&](int row, int column) { tile[row][column] = in_packed(row, column); });
    __syncthreads();
    for_each_element(rows, columns, down, [&](int row, int column) { in_strided(row, column) = tile[row][column]; });
  } else if (layout.direction == ZERO) {
    for_each_element(rows, columns, down, [&](int row, int column) { in_strided(row, column) = 0; });
  }
}
