"""The launches of this family. They suit any card. Shapes are (n, k), neither zero; strides are in elements.

Where a kernel can find a fault, its last operand is a zeroed 64-bit cell: see `fault_place`.
"""

import functools
import struct
from typing import NamedTuple

from kirigemm.errors import UnsupportedError
from kirigemm.kernels.sparsify import layout, patterns
from kirigemm.launch import Launch, Pointer, Source, device_code

Pair = tuple[int, int]

_THREADS = layout.PLANE_BYTES // 4
_BLOCK = (layout.BLOCK_ROWS, 64)
# Each warp reads 512 bytes of a row at a time, and in a transposed matrix each CTA still uses whole 32-byte sectors.
_PRUNE_CTA = (16, 256)
_MAX_CTAS = 2**31 - 1


class Operand(NamedTuple):
    element: str  # as the array libraries name it, such as "bfloat16"
    strides: Pair


def prune(shape: Pair, method: str, weights: Operand, scores: Operand | None) -> Launch:
    """Operands: the weights, the scores (unread if there are none), the contiguous result, the first NaN."""
    ranks = scores or weights
    source = _source(
        "prune",
        Weight=weights.element,
        Score=ranks.element,
        HAS_SCORES=int(scores is not None),
        IN_TILES=int(method == "tile"),
        CTA_ROWS=_PRUNE_CTA[0],
        CTA_COLUMNS=_PRUNE_CTA[1],
        TAG_BITS=patterns.TAG_BITS,
        TAG_VALUES=patterns.TAGS,
        MASK_BY_TAG_VALUES=patterns.MASK_BY_TAG,
    )
    return _launch(source, shape, _PRUNE_CTA, 4, weights.strides, ranks.strides)


def compress(shape: Pair, strides: Pair, writes: bool = True) -> Launch:
    """Operands: the weights, the blocks, the first group with too many non-zeros."""
    nibbles = sum(nibble << 4 * nonzeros for nonzeros, nibble in enumerate(patterns.NIBBLE_BY_NONZEROS))
    source = _source("compress", WRITES=int(writes), NIBBLE_BY_NONZEROS=f"{nibbles:#x}ull")
    return _launch(source, shape, _BLOCK, 3, strides)


def check(shape: Pair, strides: Pair) -> Launch:
    """The operands of `compress`, of which the second is left alone."""
    return compress(shape, strides, writes=False)


def expand(shape: Pair) -> Launch:
    """Operands: the blocks, the contiguous result."""
    return _launch(_source("expand"), shape, _BLOCK, 2)


def fault_place(cell: int) -> int | None:
    """The first fault as `row * k + column`, from the cell read as a signed integer."""
    return ~cell if cell else None


@functools.cache
def _source(entry: str, **settings: int | str | tuple[int, ...]) -> Source:
    settings |= {"BLOCK_ROWS": 64, "BLOCK_COLUMNS": 64, "BLOCK_BYTES": 4608}
    lines = [
        f"#define {name} {', '.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in (settings | {"THREADS": _THREADS}).items()
    ]
    return Source(entry, "\n".join([*lines, device_code(f"sparsify/{entry}.cu")]))


def _launch(source: Source, shape: Pair, cta: Pair, operands: int, *strides: Pair) -> Launch:
    ctas = -(-shape[0] // cta[0]) * -(-shape[1] // cta[1])
    if ctas > _MAX_CTAS:
        raise UnsupportedError(f"A matrix of shape {shape} is past the limit of {_MAX_CTAS:,} thread blocks a launch.")
    values = (struct.pack("<2I", *shape), *(struct.pack("<2q", *pair) for pair in strides))
    return Launch(source, (ctas, 1, 1), _THREADS, (*map(Pointer, range(operands)), *values))
