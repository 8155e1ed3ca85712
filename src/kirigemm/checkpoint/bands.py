"""Prunes one stored matrix, a band of rows at a time, so that memory does not grow with its height."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from kirigemm import sparse
from kirigemm.checkpoint.source import Tensor, pieces
from kirigemm.errors import InputError

ARRAY_TYPES: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
GROUP = 4
BAND_ELEMENTS = 1 << 19


def prune_tensor(tensor: Tensor, input_axis: int, method: str, write: Callable[[bytes], None]) -> float | None:
    """Writes the pruned matrix. Returns |w - pruned| / |w| in the Frobenius norm, or None if w holds an infinity."""
    rows, columns = tensor.shape
    # A band is a whole number of groups high, so no group or tile is cut, whichever axis is the input.
    band_rows = max(BAND_ELEMENTS // columns // GROUP, 1) * GROUP
    band_bytes = tensor.size_bytes // rows * band_rows
    whole_squared = lost_squared = 0.0
    for number, data in enumerate(pieces(tensor.path, tensor.start_bytes, tensor.size_bytes, band_bytes)):
        band = np.frombuffer(data, ARRAY_TYPES[tensor.dtype]).reshape(-1, columns)
        with np.errstate(invalid="ignore"):  # signalling NaNs
            squares = np.square(band.astype(np.float64))
        whole_squared += float(squares.sum())
        if math.isnan(whole_squared):
            row, column = np.argwhere(np.isnan(squares))[0]
            raise InputError(
                f"{tensor.name!r} in {tensor.path} holds NaN at row {number * band_rows + row}, column {column}, "
                "and pruning could hide it."
            )
        pruned = _pruned(band, method) if input_axis == 1 else _pruned(band.T, method).T
        if math.isfinite(whole_squared):
            lost_squared += float((squares * (_bits(pruned) == 0)).sum())
        write(pruned.tobytes())
    if math.isinf(whole_squared):
        return None
    return math.sqrt(lost_squared / whole_squared) if whole_squared else 0.0


def _pruned(w: NDArray[Any], method: str) -> NDArray[Any]:
    if w.dtype != np.float32:
        pruned: NDArray[Any] = sparse.prune(w, method)
        return pruned
    # `prune` takes 16-bit weights. Pruning ones by the full magnitudes gives the mask with nothing rounded.
    kept = _bits(sparse.prune(np.ones(w.shape, np.float16), method, scores=np.abs(w))) != 0
    return np.where(kept, w, np.float32(0))


def _bits(values: NDArray[Any]) -> NDArray[Any]:
    return values.view(f"u{values.itemsize}")
