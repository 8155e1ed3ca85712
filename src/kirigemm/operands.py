"""Reads the arguments of a multiply, and refuses the wrong ones before anything is launched or written."""

import math
from dataclasses import dataclass
from typing import Any

from kirigemm.dtypes import as_dtype
from kirigemm.errors import InputError, InputTypeError, UnsupportedError
from kirigemm.plan import ALIGNMENT_BYTES
from kirigemm.problem import Problem
from kirigemm.runtime.arrays import Array, describe
from kirigemm.sparse import SparseMatrix


@dataclass(slots=True)
class Operand:
    name: str
    array: Array  # of a sparse operand, its compressed bytes
    shape: tuple[int, ...]
    dtype: str  # as NumPy spells it
    k_axis: int  # the dimension that the product sums over
    sparse: SparseMatrix | None

    def without_k(self, values: tuple[int, ...]) -> tuple[int, ...]:
        return values[: self.k_axis] + values[self.k_axis + 1 :]

    def __str__(self) -> str:
        return f"{self.name} of shape {self.shape}"


@dataclass(slots=True)
class Product:
    """A checked `left @ right`, summed over each one's `k_axis`."""

    left: Operand
    right: Operand
    out: Array | None
    shape: tuple[int, ...]
    problem: Problem  # a sparse operand is its weight; with one on the left, it describes the transposed product

    @property
    def dense(self) -> Array:
        """The operand whose library allocates the result."""
        return (self.right if self.left.sparse else self.left).array


def read_product(a: object, b: object, out: object, *, linear: bool) -> Product:
    """`a @ b.T` if `linear`, or else `a @ b`."""
    left, right = _operand(a, "x" if linear else "a", k_last=True), _operand(b, "w" if linear else "b", k_last=linear)
    _check_pair(left, right)
    rows, columns = left.without_k(left.shape), right.without_k(right.shape)
    m, n, k = math.prod(rows), math.prod(columns), left.shape[-1]
    m, n = (n, m) if left.sparse else (m, n)
    problem = Problem(m, n, k, left.dtype, sparse=bool(left.sparse or right.sparse))
    product = Product(left, right, None if out is None else describe(out, "out"), rows + columns, problem)
    if product.out is not None:
        _check_out(product, product.out)
    return product


def _operand(value: Any, name: str, *, k_last: bool) -> Operand:
    if isinstance(value, SparseMatrix):
        return _sparse_operand(value, name, k_axis=int(k_last))
    array = describe(value, name)
    if not array.shape:
        raise InputError(f"{name} is a scalar, but must have at least one dimension.")
    _check_no_grad(array, name)
    return Operand(name, array, array.shape, array.dtype, len(array.shape) - 1 if k_last else 0, None)


def _sparse_operand(matrix: SparseMatrix, name: str, k_axis: int) -> Operand:
    if k_axis != (0 if matrix.transposed else 1):
        raise UnsupportedError(
            f"{name} is 2:4 sparse along dimension {1 - k_axis}, but the product sums over its dimension {k_axis}. "
            "With ws = compress(w), use linear(x, ws), matmul(x, ws.T) or matmul(ws, b); "
            "for the other direction, prune and compress w.T."
        )
    data = matrix._checked_data()
    if data.device is not None and data.address % ALIGNMENT_BYTES:
        raise InputError(f"{name}.data must start on a multiple of {ALIGNMENT_BYTES} bytes. Pass a copy.")
    return Operand(name, data, matrix.shape, as_dtype(matrix.dtype).array_name, k_axis, matrix)


def _check_pair(left: Operand, right: Operand) -> None:
    if left.sparse and right.sparse:
        raise UnsupportedError(f"Only one of {left.name} and {right.name} may be sparse. Call to_dense() on the other.")
    if len(right.shape) > 2:
        raise UnsupportedError(f"{right} is a batch of matrices; only {left.name} may have leading dimensions.")
    if left.shape[-1] != right.shape[right.k_axis]:
        raise InputError(
            f"Cannot multiply {left} by {right}: the last dimension of {left.name} ({left.shape[-1]}) "
            f"must equal dimension {right.k_axis} of {right.name} ({right.shape[right.k_axis]})."
        )
    _check_alike(left, right.name, right.dtype, right.array)


def _check_alike(left: Operand, name: str, dtype: str, array: Array) -> None:
    if dtype != left.dtype:
        raise InputTypeError(f"{left.name} is {left.dtype} but {name} is {dtype}; they must have one element type.")
    if array.device != left.array.device:
        raise InputError(f"{left.name} is on {left.array.place} but {name} is on {array.place}; move one of them.")


def _check_out(product: Product, out: Array) -> None:
    if out.shape != product.shape:
        raise InputError(f"out has shape {out.shape}, but the product has shape {product.shape}.")
    _check_alike(product.left, "out", out.dtype, out)
    _check_no_grad(out, "out")
    if not out.writable:
        raise InputError("out is read-only.")
    if out.overlaps_itself():
        raise InputError(f"out overlaps itself: with strides {out.strides}, its elements may share memory.")
    for operand in (product.left, product.right):
        if out.overlaps(operand.array):
            raise InputError(f"out overlaps {operand.name}, which would be overwritten while it is being read.")


def _check_no_grad(array: Array, name: str) -> None:
    if array.tracks_grad():
        raise UnsupportedError(
            f"{name} requires grad, but kirigemm records nothing for autograd, so its gradient would be lost. "
            f"Call it under torch.no_grad() or torch.inference_mode(), or pass {name}.detach()."
        )
