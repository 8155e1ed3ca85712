"""The compressed format in NumPy: writing it, reading it, and finding what is wrong with it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kirigemm.dtypes import BF16
from kirigemm.errors import FormatError
from kirigemm.kernels.sparsify.layout import BLOCK_ROWS, VALUES_BYTES, compressed_shape
from kirigemm.kernels.sparsify.patterns import LEGAL_NIBBLES, NIBBLE_BY_NONZEROS
from kirigemm.sparse._chunks import Window, first_true, padded, store, windows

BLOCK_COLUMNS = 64
_NIBBLE_BY_NONZEROS = np.array(NIBBLE_BY_NONZEROS, np.uint8)
_IS_LEGAL_BYTE = np.array([byte & 15 in LEGAL_NIBBLES and byte >> 4 in LEGAL_NIBBLES for byte in range(256)])

# Where each 16-byte chunk of a block's values lies. The swizzle is its own inverse.
_SWIZZLE = np.array([4 * row + (chunk ^ (row >> 1 & 3)) for row in range(BLOCK_ROWS) for chunk in range(4)])
# For each 16-bit half of a block's metadata, the run of 16 columns it describes, as 4 * row + run.
_RUN_BY_HALF = np.array([4 * (t // 32 * 16 + t % 32 // 4 + 8 * half) + t % 4 for t in range(128) for half in (0, 1)])
_HALF_BY_RUN = np.argsort(_RUN_BY_HALF)


def first_crowded_group(weights: NDArray[Any]) -> int | None:
    """The place, as `row * k + column`, of the first group with more than two non-zeros."""
    bits = weights.view(np.uint16)
    flags = ((window, _nibbles(_nonzero(padded(bits[window], window))) == 0) for window in windows(bits.shape, 4))
    return first_true(bits.shape, flags, step=4)


def compress(weights: NDArray[Any], data: NDArray[np.uint8]) -> int | None:
    """Fills `data`, or stops and returns the place of the first group with more than two non-zeros."""
    bits = weights.view(np.uint16)
    for window in windows(bits.shape, BLOCK_ROWS):
        dense = padded(bits[window], window)
        nonzero = _nonzero(dense)
        nibbles = _nibbles(nonzero)
        if not nibbles.all():
            return first_crowded_group(weights)
        groups = (dense * nonzero).view(np.uint64)  # the product turns -0 into +0
        values = np.stack([(groups >> shift).astype(np.uint16) for shift in _shifts(nibbles)], axis=-1)
        blocks = _blocks(data, window)
        blocks[..., :VALUES_BYTES] = _to_blocks(values.reshape(len(dense), -1), 16, _SWIZZLE)
        blocks[..., VALUES_BYTES:] = _to_blocks(nibbles[:, 0::2] | nibbles[:, 1::2] << 4, 2, _RUN_BY_HALF)
    return None


def expand(data: NDArray[np.uint8], out: NDArray[Any]) -> None:
    """Fills `out` with the matrix that `data` holds."""
    for window in windows(out.shape, BLOCK_ROWS):
        store(out.view(np.uint16), window, _expanded(_blocks(data, window)))


def validate(data: NDArray[Any], n: int, k: int) -> None:
    """Raises unless a kernel can safely read `data` as an [n, k] matrix."""
    expected = compressed_shape(n, k, BF16)
    if data.dtype != np.uint8 or data.shape != expected:
        raise FormatError(f"a {n} x {k} matrix takes uint8{list(expected)}, not {data.dtype}{list(data.shape)}")
    for window in windows((n, k), BLOCK_ROWS):
        blocks = _blocks(data, window)
        rows, columns = window
        legal = _IS_LEGAL_BYTE.take(blocks[..., VALUES_BYTES:]).all(axis=-1)
        if not legal.all():
            across, down = np.argwhere(~legal)[0]
            row, column = rows.start + down * BLOCK_ROWS, columns.start + across * BLOCK_COLUMNS
            raise FormatError(f"the block at row {row}, column {column} has illegal 2:4 metadata")
        if rows.stop > n or columns.stop > k:
            dense = _expanded(blocks)
            if dense[n - rows.start :].any() or dense[:, k - columns.start :].any():
                raise FormatError(f"the padding around the {n} x {k} matrix is not zero")


def _nonzero(bits: NDArray[np.uint16]) -> NDArray[np.bool_]:
    nonzero: NDArray[np.bool_] = (bits & 0x7FFF) != 0
    return nonzero


def _nibbles(nonzero: NDArray[np.bool_]) -> NDArray[np.uint8]:
    # The product gathers the lowest bits of a word's four bytes in its top byte.
    return _NIBBLE_BY_NONZEROS.take(nonzero.view(np.uint32) * np.uint32(0x01020408) >> 24)


def _shifts(nibbles: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where the two kept values lie, in bits, when a group is read as one 64-bit word."""
    return (nibbles & 3) * 16, (nibbles >> 2) * 16


def _blocks(data: NDArray[np.uint8], window: Window) -> NDArray[np.uint8]:
    rows, columns = window
    across = slice(columns.start // BLOCK_COLUMNS, columns.stop // BLOCK_COLUMNS)
    return data[across, rows.start // BLOCK_ROWS : rows.stop // BLOCK_ROWS]


def _to_blocks(rows: NDArray[Any], unit_bytes: int, order: NDArray[Any]) -> NDArray[Any]:
    """Cuts rows into blocks of bytes. A block's row is four units, and `order` says which unit lies where."""
    units = rows.view(f"V{unit_bytes}").reshape(len(rows) // BLOCK_ROWS, BLOCK_ROWS, -1, 4).transpose(2, 0, 1, 3)
    return units.reshape(*units.shape[:2], -1).take(order, axis=-1).view(np.uint8)


def _from_blocks(blocks: NDArray[np.uint8], order: NDArray[Any]) -> NDArray[Any]:
    """The reverse of `_to_blocks`, given the inverse order, as rows of bytes."""
    across, down, size_bytes = blocks.shape
    units = blocks.view(f"V{size_bytes // len(order)}").take(order, axis=-1).reshape(across, down * BLOCK_ROWS, 4)
    return np.ascontiguousarray(units.transpose(1, 0, 2)).reshape(down * BLOCK_ROWS, -1).view(np.uint8)


def _expanded(blocks: NDArray[np.uint8]) -> NDArray[Any]:
    values = _from_blocks(blocks[..., :VALUES_BYTES], _SWIZZLE).view(np.uint16).astype(np.uint64)
    metadata = _from_blocks(blocks[..., VALUES_BYTES:], _HALF_BY_RUN)
    first, second = _shifts(np.stack([metadata & 15, metadata >> 4], axis=-1).reshape(len(metadata), -1))
    dense: NDArray[Any] = (values[:, 0::2] << first | values[:, 1::2] << second).view(np.uint16)
    return dense
