"""These prune, check, compress and expand a matrix [n, k], or each matrix of a stack [e, n, k]."""

from collections.abc import Iterable, Sequence
from typing import Any

from kirigemm.dtypes import as_dtype
from kirigemm.errors import InputError, InputTypeError, UnsupportedError, unknown_name
from kirigemm.formats.sparse import ELEMENTS, compressed_shape, group_columns
from kirigemm.problem import MAX_SIZE
from kirigemm.runtime.arrays import Array
from kirigemm.runtime.eager import eager
from kirigemm.runtime.frozen_copies import cuts_gradient
from kirigemm.runtime.libraries import describe
from kirigemm.sparse._backend import backend_for, each_matrix
from kirigemm.sparse.matrix import SparseMatrix

_METHODS = ("strip", "tile")
_SCORE_TYPES = ("bfloat16", "float16", "float32", "float64")


@eager
def prune(w: Any, method: str = "strip", *, scores: Any = None) -> Any:
    """Returns a copy of `w[n, k]` that is 2:4 along k. Kept values are copied exactly, and the rest become +0.

    "strip" keeps the two largest magnitudes in each group of four. "tile" keeps, in each 4 x 4 tile, the two per row
    and two per column with the largest sum, so that the transpose is 2:4 as well. Ties go to the earlier position.
    `scores`, of the same shape, ranks in place of the magnitudes: signed, and compared as float32. NaN is an error.
    float32 is pruned to 1:2, in pairs and in 2 x 2 tiles. Under torch's autograd, the kept weights get their gradient.
    """
    weights = _weights(w)
    if not isinstance(method, str) or method not in _METHODS:
        raise unknown_name("pruning method", method, _METHODS)
    ranks = None if scores is None else _scores(scores, weights)
    pruned = weights.empty(weights.shape)
    for which, (matrix, its_ranks, out) in _each_filled(weights, ranks or weights, pruned):
        if (place := backend_for(matrix).prune(matrix, ranks and its_ranks, method, out)) is not None:
            row, column = divmod(place, weights.shape[-1])
            holder = "w" if scores is None else "w or scores"
            raise InputError(f"{holder} holds NaN at {which}row {row}, column {column}, and pruning could hide it.")
    if weights.tracks_grad():
        return w.where(_kept(w.detach(), method, scores), 0)
    return pruned.owner


@eager
def check(w: Any) -> bool:
    """Says whether each group of four in the rows of `w[n, k]` has at most two non-zeros; in float32, each pair one.

    -0.0 is zero, and NaN is not.
    """
    weights = _weights(w)
    return all(backend_for(each).first_crowded_group(each) is None for _, (each,) in _each_filled(weights))


@eager
def compress(w: Any) -> SparseMatrix:
    """Returns a frozen, compressed copy of `w[n, k]` on the same device. It does not prune: `w` must be 2:4 along k.

    No gradient reaches `w`. If autograd follows it, the backward pass or the optimizer's step that misses it raises.
    """
    weights = _weights(w)
    *stack, n, k = weights.shape
    data = weights.empty((*stack, *compressed_shape(n, k, as_dtype(weights.dtype))), "uint8")
    for which, (matrix, stored) in _each_filled(weights, data):
        if (place := backend_for(matrix).compress(matrix, stored)) is not None:
            row, column = divmod(place, k)
            size = group_columns(as_dtype(weights.dtype))
            raise InputError(
                f"w is not {size // 2}:{size} sparse: {which}row {row}, group {column // size} "
                f"(columns {column} to {min(column + size, k) - 1}) has too many non-zeros. "
                "Prune it first, with kirigemm.sparse.prune."
            )
    return SparseMatrix(data.owner, weights.shape, weights.dtype, _cuts_gradient=cuts_gradient(weights))


def to_dense(matrix: SparseMatrix) -> Any:
    """Does the same as `matrix.to_dense()`."""
    if not isinstance(matrix, SparseMatrix):
        raise InputTypeError(f"to_dense takes a SparseMatrix, not {type(matrix).__name__}.")
    return matrix.to_dense()


def _each_filled(weights: Array, *others: Array) -> Iterable[tuple[str, Sequence[Array]]]:
    return () if 0 in weights.shape else each_matrix(weights.shape, weights, *others)


def _kept(w: Any, method: str, scores: Any) -> Any:
    """Returns the mask that `prune` chooses for a torch tensor. A weight may be kept although it is zero."""
    ones = w.new_ones(1, 1).expand(w.shape)
    return prune(ones, method, scores=w.float().abs() if scores is None else scores).bool()


def _matrix(value: object, name: str) -> Array:
    if isinstance(value, SparseMatrix):
        raise InputTypeError(f"{name} is compressed already. Pass a dense array, such as {name}.to_dense().")
    # The weight of a compressed layer in kirigemm.torch gives its values on request.
    array = describe(value.expanded() if hasattr(value, "expanded") else value, name)
    if len(array.shape) not in (2, 3):
        raise InputError(f"{name} must have two dimensions, or a stack's three, but has shape {array.shape}.")
    if max(array.shape) > MAX_SIZE:
        raise UnsupportedError(f"{name} has shape {array.shape}, past the limit of {MAX_SIZE:,} a side.")
    return array


def _weights(w: object) -> Array:
    weights = _matrix(w, "w")
    as_dtype(weights.dtype, ELEMENTS)
    return weights


def _scores(value: object, weights: Array) -> Array:
    scores = _matrix(value, "scores")
    if scores.shape != weights.shape:
        raise InputError(f"scores has shape {scores.shape}, but w has shape {weights.shape}.")
    if scores.dtype not in _SCORE_TYPES:
        raise InputTypeError(f"scores must hold one of {', '.join(_SCORE_TYPES)}, not {scores.dtype}.")
    if scores.device != weights.device:
        raise InputError(f"scores is on {scores.place}, but w is on {weights.place}.")
    if scores.device is not None and type(scores) is not type(weights):
        raise InputTypeError("On a GPU, w and scores must come from one library, whose stream orders the work on both.")
    return scores
