"""What is asked: the sizes and kind of one matrix product."""

import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kirigemm.dtypes import as_dtype
from kirigemm.errors import InputError, InputTypeError, UnsupportedError

# TMA coordinates are 32-bit signed, and an edge tile reaches past the end of its matrix.
MAX_SIZE = 2**31 - 1024


@dataclass(frozen=True, slots=True, init=False)
class Problem:
    """The product `x[m, k] @ w[n, k].T`. With `sparse`, `w` is 2:4 sparse along k."""

    m: int
    n: int
    k: int
    dtype: str
    sparse: bool
    # The fields as a plain tuple, which hashes without running Python code.
    _key: tuple[int, int, int, str, bool] = field(init=False, repr=False, compare=False)

    def __init__(self, m: int, n: int, k: int, dtype: object = "bf16", sparse: bool = False) -> None:
        if not isinstance(sparse, bool | np.bool_):
            raise InputTypeError(f"sparse must be True or False, not {sparse!r}.")
        key = (_size("m", m), _size("n", n), _size("k", k), as_dtype(dtype).name, bool(sparse))
        for name, value in zip(self.__match_args__, key, strict=True):
            object.__setattr__(self, name, value)
        object.__setattr__(self, "_key", key)

    @property
    def flops(self) -> int:
        """Operations of the dense product, so that dense and sparse rates compare."""
        return 2 * self.m * self.n * self.k

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k} {self.dtype}{' 2:4' if self.sparse else ''}"

    __match_args__ = ("m", "n", "k", "dtype", "sparse")


def _size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputTypeError(f"{name} must be an integer, not {value!r}.")
    size = operator.index(value)
    if size < 0:
        raise InputError(f"{name} must not be negative, but is {size}.")
    if size > MAX_SIZE:
        raise UnsupportedError(f"{name} is {size:,}, past the limit of {MAX_SIZE:,}.")
    return size
