"""This module defines the compressed 2:4 matrix."""

from dataclasses import dataclass
from typing import Any

from kirigemm.dtypes import as_dtype
from kirigemm.errors import InputTypeError
from kirigemm.formats.sparse import ELEMENTS, compressed_shape
from kirigemm.runtime.arrays import Array
from kirigemm.runtime.eager import eager
from kirigemm.runtime.encoded import EncodedMatrix
from kirigemm.sparse._backend import backend_for, each_matrix


@dataclass(frozen=True, eq=False, repr=False)
class SparseMatrix(EncodedMatrix):
    """Holds a 2:4 matrix in the form that the multiply reads. Get one from `compress` or `load`.

    It is stored as [n, k], sparse along k. Its transpose shares `data`, and has `shape` (k, n) and `transposed` set.
    A stack of matrices, such as a layer's experts, has the shape [e, n, k], and its `data` has a dimension more.
    formats/sparse.py gives the layout of `data`.
    """

    dtype: str  # "bf16", "fp16", "e4m3", "e5m2", "int8", or "fp32", which is 1:2
    transposed: bool = False

    def __post_init__(self) -> None:
        shape = self._integer_shape()
        if len(shape) not in (2, 3):
            raise InputTypeError(f"A sparse matrix's shape is two integers, or a stack's three, not {self.shape!r}.")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", as_dtype(self.dtype, ELEMENTS).name)
        self._checked_data()

    @staticmethod
    def _unchecked(data: Any, shape: tuple[int, ...], dtype: str, transposed: bool = False) -> "SparseMatrix":
        """Makes a matrix quickly enough for every call, in a way that torch.compile can trace.

        Whatever reads `data` checks it first.
        """
        matrix = object.__new__(SparseMatrix)
        object.__setattr__(matrix, "data", data)
        object.__setattr__(matrix, "shape", shape)
        object.__setattr__(matrix, "dtype", dtype)
        object.__setattr__(matrix, "transposed", transposed)
        return matrix

    def _checked_data(self) -> Array:
        *stack, n, k = self._stored_shape
        return self._bytes_of_shape((*stack, *compressed_shape(n, k, as_dtype(self.dtype))), "a sparse matrix")

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        return self._swapped_shape if self.transposed else self.shape

    @property
    def T(self) -> "SparseMatrix":
        """Gives the transpose, or that of each matrix in a stack."""
        return self._view(self._unchecked(self.data, self._swapped_shape, self.dtype, not self.transposed))

    @eager
    def to_dense(self) -> Any:
        """Gives the matrix with its zeros, in the library and on the device that hold `data`."""
        data = self._checked_data()
        dense = data.empty(self._stored_shape, as_dtype(self.dtype).array_name)
        if 0 not in self.shape:
            for _, (stored, values) in each_matrix(dense.shape, data, dense):
                backend_for(data).expand(stored, values)
        return dense.owner.swapaxes(-1, -2) if self.transposed else dense.owner

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseMatrix, (self.data, self.shape, self.dtype, self.transposed)

    def __repr__(self) -> str:
        transposed = ", transposed=True" if self.transposed else ""
        return f"SparseMatrix(shape={self.shape}, dtype={self.dtype!r}, device={self.device!r}{transposed})"
