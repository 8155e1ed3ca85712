"""The copy that brings a strided matrix of 16-bit elements into packed rows for TMA, and takes a result back."""

import enum
import functools
import math
import struct
from collections.abc import Sequence

from kirigemm.errors import UnsupportedError
from kirigemm.launch import Launch, Pointer, Source, device_code

MAX_ROW_DIMS = 8
_TILE = 64
_THREADS = 256

Dim = tuple[int, int]  # a size, and a stride in elements


class Direction(enum.IntEnum):
    PACK = 0
    UNPACK = 1
    ZERO = 2  # fills the strided matrix, and leaves the packed one alone


@functools.cache
def source() -> Source:
    constants = {"TILE": _TILE, "THREADS": _THREADS, "MAX_ROW_DIMS": MAX_ROW_DIMS, **Direction.__members__}
    header = "".join(f"constexpr int {name} = {value:d};\n" for name, value in constants.items())
    return Source("staging_copy", header + device_code("staging/copy.cu"))


def launch(direction: Direction, rows: Sequence[Dim], columns: Dim, pitch: int) -> Launch:
    """Operand 0 is the strided matrix, whose `rows` run outermost first. Operand 1 has its rows `pitch` apart."""
    if len(rows) > MAX_ROW_DIMS:
        raise UnsupportedError(
            f"An operand has {len(rows)} leading dimensions that do not merge, past the limit of {MAX_ROW_DIMS}. "
            "Pass a contiguous copy."
        )
    sizes, strides = zip(*reversed(rows), *[(1, 0)] * (MAX_ROW_DIMS - len(rows)), strict=True)
    height, (width, column_stride) = math.prod(sizes), columns
    rows_are_nearer = height > 1 and (width == 1 or abs(strides[0]) < abs(column_stride))
    fields = (height, width, column_stride, pitch, len(rows), *sizes, *strides, rows_are_nearer, direction)
    tiles = -(-height // _TILE) * -(-width // _TILE)
    layout = struct.pack(f"{len(fields)}q", *fields)
    return Launch(source(), (tiles, 1, 1), _THREADS, (Pointer(0), Pointer(1), layout))
