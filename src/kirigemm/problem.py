"""What is asked: the sizes and kind of one matrix product."""

import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kirigemm import dtypes
from kirigemm.dtypes import DType, as_dtype
from kirigemm.errors import InputError, InputTypeError, UnsupportedError, unknown_name

# TMA coordinates are 32-bit signed, and an edge tile reaches past the end of its matrix.
MAX_SIZE = 2**31 - 1024

# Of `a[m, k] @ b[k, n]`, a letter each: "n" if it is row-major, "t" if it is the transpose of a row-major matrix.
LAYOUTS = ("nt", "nn", "tt", "tn")

_MIXABLE = ((*dtypes.FP8, dtypes.E2M3, dtypes.E3M2, dtypes.E2M1), dtypes.FP8_FNUZ)


class Kind(NamedTuple):
    """A problem but for its sizes."""

    x: DType
    w: DType
    out: DType
    sparse: bool
    layout: str
    fast_accumulate: bool
    scale_block: int

    @property
    def x_is_k_major(self) -> bool:
        return self.layout[0] == "n"

    @property
    def w_is_k_major(self) -> bool:
        return self.layout[1] == "t"

    @property
    def w_bits(self) -> float:
        """Stored for each element of the dense matrix, with a sparse one's metadata."""
        return self.w.bits / 2 + (2 if self.w.bits == 32 else 1) if self.sparse else self.w.bits


@dataclass(frozen=True, slots=True, init=False)
class Problem:
    """`batch` products `x[m, k] @ w[n, k].T`. With `sparse`, `w` is 2:4 sparse along k, or 1:2 in 32 bits."""

    m: int
    n: int
    k: int
    dtype: str  # of x
    sparse: bool
    batch: int
    w_dtype: str  # floats of 8 bits or fewer can be mixed
    out_dtype: str
    layout: str  # one of LAYOUTS; the default, "nt", has k contiguous in both
    fast_accumulate: bool  # FP8 sums stay in the tensor cores, which keep about 14 bits on Hopper
    scale_block: int  # elements along k that share a scale; 0 without block scales
    kind: Kind = field(init=False, repr=False, compare=False)
    # The fields as a plain tuple, which hashes without running Python code.
    _key: tuple[int, int, int, int, Kind] = field(init=False, repr=False, compare=False)

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        dtype: object = "bf16",
        sparse: bool = False,
        *,
        batch: int = 1,
        w_dtype: object = None,
        out_dtype: object = None,
        layout: str = "nt",
        fast_accumulate: bool = False,
        scale_block: int = 0,
    ) -> None:
        sizes = (_size("m", m), _size("n", n), _size("k", k), _size("batch", batch))
        self._fill(sizes, _kind(dtype, w_dtype, out_dtype, sparse, layout, fast_accumulate, scale_block))

    @classmethod
    def _of(cls, kind: Kind, sizes: Sequence[int]) -> "Problem":
        """From an m, n, k and batch that are known to be good."""
        problem = object.__new__(cls)
        problem._fill(sizes, kind)
        return problem

    def _fill(self, sizes: Sequence[int], kind: Kind) -> None:
        values = (*sizes[:3], kind.x.name, kind.sparse, sizes[3], kind.w.name, kind.out.name, *kind[4:], kind)
        for name, value in zip(self.__slots__, (*values, (*sizes, kind)), strict=True):
            object.__setattr__(self, name, value)

    @property
    def flops(self) -> int:
        """Operations of the dense product, so that dense and sparse rates compare."""
        return 2 * self.batch * self.m * self.n * self.k

    def to_dict(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in dataclasses.fields(self) if entry.init}

    def __str__(self) -> str:
        kind = self.kind
        words = (
            f"{self.batch} of " * (self.batch != 1),
            f"{self.m} x {self.n} x {self.k} {self.dtype}",
            f" by {self.w_dtype}" * (kind.w is not kind.x),
            f" to {self.out_dtype}" * (kind.out is not default_output(kind.x)),
            (" 1:2" if kind.w.bits == 32 else " 2:4") * self.sparse,
            f" {self.layout}" * (self.layout != "nt"),
            " with fast accumulation" * self.fast_accumulate,
            f" in scaled blocks of {self.scale_block}" * (self.scale_block > 0),
        )
        return "".join(words)

    __match_args__ = ("m", "n", "k", "dtype", "sparse")


def default_output(dtype: DType) -> DType:
    """The type of a product's result, unless another is asked for."""
    if dtype in (dtypes.INT8, dtypes.INT4):
        return dtypes.INT32
    return dtypes.BF16 if dtype.bits <= 8 else dtypes.FP32 if dtype is dtypes.TF32 else dtype


def _kind(dtype: object, w_dtype: object, out_dtype: object, sparse: Any, layout: Any, fast: Any, block: Any) -> Kind:
    x = as_dtype(dtype, dtypes.ALL)
    w = x if w_dtype is None else as_dtype(w_dtype, dtypes.ALL)
    if w is not x and not any(x in group and w in group for group in _MIXABLE):
        raise InputTypeError(f"x is {x} but w is {w}; only floats of 8 bits or fewer can be mixed.")
    sparse, fast = _flag("sparse", sparse), _flag("fast_accumulate", fast)
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise unknown_name("layout", layout, LAYOUTS)
    if sparse:
        layout = layout[0] + "t"  # a compressed weight has one layout
        if x is dtypes.FP32:
            x = w = dtypes.TF32  # no sparse instruction multiplies in fp32
    out = default_output(x) if out_dtype is None else as_dtype(out_dtype, dtypes.ALL)
    out = dtypes.FP32 if out is dtypes.TF32 else out
    return Kind(x, w, out, sparse, layout, fast and x in dtypes.FP8, _size("scale_block", block))


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputTypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _size(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputTypeError(f"{name} must be an integer, not {value!r}.")
    size = operator.index(value)
    if size < 0:
        raise InputError(f"{name} must not be negative, but is {size}.")
    if size > MAX_SIZE:
        raise UnsupportedError(f"{name} is {size:,}, past the limit of {MAX_SIZE:,}.")
    return size


class Limits(NamedTuple):
    """What the caller rules out, whatever it costs."""

    sm_budget: int | None = None  # the most SMs that the kernel may occupy
    batch_invariant: bool = False  # a row's bits must not depend on m
