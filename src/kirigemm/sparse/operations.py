"""Prune, check, compress and expand: the checks on their arguments, and their errors."""

from typing import Any

from kirigemm.dtypes import DType, as_dtype
from kirigemm.errors import InputError, InputTypeError, UnsupportedError, unknown_name
from kirigemm.kernels.sparsify.layout import compressed_shape
from kirigemm.problem import MAX_SIZE
from kirigemm.sparse._backend import backend_for
from kirigemm.sparse._libraries import device_of, empty, library_of, type_name
from kirigemm.sparse.matrix import SparseMatrix

_METHODS = ("strip", "tile")
_SCORE_TYPES = ("bfloat16", "float16", "float32", "float64")


def prune(w: Any, method: str = "strip", *, scores: Any = None) -> Any:
    """A copy of `w[n, k]` that is 2:4 sparse along k. Kept values are copied exactly, and the rest become +0.

    "strip" keeps the two largest magnitudes in each group of four. "tile" keeps, in each 4 x 4 tile, the two per row
    and two per column with the largest sum, so that the transpose is 2:4 as well. Ties go to the earlier position.
    `scores`, of the same shape, ranks in place of the magnitudes: signed, and compared as float32. NaN is an error.
    """
    dtype = _weight_type(w)
    if not isinstance(method, str) or method not in _METHODS:
        raise unknown_name("pruning method", method, _METHODS)
    if scores is not None:
        _check_scores(scores, w)
    backend = backend_for(w)
    pruned = empty(tuple(w.shape), dtype.array_name, like=w)
    place = None if 0 in w.shape else backend.prune(w, scores, method, pruned)
    if place is not None:
        row, column = divmod(place, w.shape[1])
        holder = "w" if scores is None else "w or scores"
        raise InputError(f"{holder} holds NaN at row {row}, column {column}, and pruning could hide it.")
    return pruned


def check(w: Any) -> bool:
    """Whether each group of four along the rows of `w[n, k]` has at most two non-zeros. -0.0 is zero; NaN is not."""
    _weight_type(w)
    backend = backend_for(w)
    return 0 in w.shape or backend.first_crowded_group(w) is None


def compress(w: Any) -> SparseMatrix:
    """The compressed form of `w[n, k]`, on the same device. It does not prune: `w` must be 2:4 sparse along k."""
    dtype = _weight_type(w)
    backend = backend_for(w)
    n, k = w.shape
    data = empty(compressed_shape(n, k), "uint8", like=w)
    place = None if 0 in w.shape else backend.compress(w, data)
    if place is not None:
        row, column = divmod(place, k)
        raise InputError(
            f"w is not 2:4 sparse: row {row}, group {column // 4} (columns {column} to {min(column + 4, k) - 1}) "
            "has more than two non-zeros. Prune it first, with kirigemm.sparse.prune."
        )
    return SparseMatrix(data, (n, k), dtype.name)


def to_dense(matrix: SparseMatrix) -> Any:
    """The same as `matrix.to_dense()`."""
    if not isinstance(matrix, SparseMatrix):
        raise InputTypeError(f"to_dense takes a SparseMatrix, not {type(matrix).__name__}.")
    return matrix.to_dense()


def _check_matrix(array: Any, name: str) -> None:
    if library_of(array, name) == "torch" and (str(array.layout) != "torch.strided" or array.is_nested):
        raise InputTypeError(f"{name} must be an ordinary strided tensor, not a sparse or nested one.")
    if array.ndim != 2:
        raise InputError(f"{name} must have two dimensions, but has shape {tuple(array.shape)}.")
    if max(array.shape) > MAX_SIZE:
        raise UnsupportedError(f"{name} has shape {tuple(array.shape)}, past the limit of {MAX_SIZE:,} a side.")


def _weight_type(w: Any) -> DType:
    _check_matrix(w, "w")
    return as_dtype(w.dtype)


def _check_scores(scores: Any, w: Any) -> None:
    _check_matrix(scores, "scores")
    if tuple(scores.shape) != tuple(w.shape):
        raise InputError(f"scores has shape {tuple(scores.shape)}, but w has shape {tuple(w.shape)}.")
    if type_name(scores) not in _SCORE_TYPES:
        raise InputTypeError(f"scores must hold one of {', '.join(_SCORE_TYPES)}, not {type_name(scores)}.")
    if device_of(scores) != device_of(w):
        raise InputError(f"scores is on {device_of(scores)}, but w is on {device_of(w)}.")
