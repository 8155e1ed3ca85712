"""A problem is what is asked: the sizes and kind of one matrix product."""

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
    """A kind is a problem but for its sizes."""

    x: DType
    w: DType
    out: DType
    sparse: bool
    layout: str
    fast_accumulate: bool
    scale_block: int
    scale: DType | None = None  # the type of a quantised weight's scales; None for any other weight
    scale_rows: int = 1
    zero_points: bool = False
    grouped: bool = False

    @property
    def x_is_k_major(self) -> bool:
        return self.layout[0] == "n"

    @property
    def w_is_k_major(self) -> bool:
        return self.layout[1] == "t"

    @property
    def expanded(self) -> "Kind":
        """Gives the dense product that stands for this one, once a quantised weight and an FP8 x are widened."""
        if self.scale is None:
            return self
        wide = dtypes.BF16 if self.x is dtypes.E4M3 else self.x
        return Kind(wide, wide, self.out, False, self.layout, False, 0, grouped=self.grouped)

    @property
    def multiplied(self) -> tuple[DType, DType]:
        """Gives the types in which x and w meet. A narrow weight is unpacked to the type of x."""
        return (self.x, self.x if self.scale else self.w)

    @property
    def w_is_blocked(self) -> bool:
        """Says whether the weight is stored in blocks, so that a tile's part of it is contiguous."""
        return self.sparse or (self.scale is not None and self.w.bits == 4)

    @property
    def x_bits(self) -> float:
        """Gives the bits stored for each element of x, with its share of any block scales."""
        return self.x.bits + (self._block_scale_bits if self.x.bits <= 8 else 0)

    @property
    def _block_scale_bits(self) -> float:
        """Short blocks have a scale of one byte, and others one of four."""
        return self.scale_block and (8 if self.scale_block <= 32 else 32) / self.scale_block

    @property
    def w_bits(self) -> float:
        """Gives the bits stored for each element of the dense matrix, with its share of the metadata or the scales."""
        if self.scale and self.scale_block:
            return self.w.bits + (self.scale.bits + self.zero_points * self.w.bits) / self.scale_block / self.scale_rows
        bits = self.w.bits / 2 + (2 if self.w.bits == 32 else 1) if self.sparse else self.w.bits
        return bits + self._block_scale_bits


@dataclass(frozen=True, init=False)
class Problem:
    """A problem is `batch` products `x[m, k] @ w[n, k].T`. With `sparse`, `w` is 2:4 sparse along k, or 1:2 in 32 bits.

    With `groups`, there are that many weights, and the m rows of x are divided among them when the product runs.
    """

    m: int
    n: int
    k: int
    dtype: str  # of x
    sparse: bool
    batch: int
    w_dtype: str  # floats of 8 bits or fewer can be mixed, and a 16-bit x can have a quantised weight
    out_dtype: str
    layout: str  # one of LAYOUTS; the default, "nt", has k contiguous in both
    fast_accumulate: bool  # FP8 sums stay in the tensor cores, which keep about 14 bits on Hopper
    scale_block: int  # elements along k that share a scale; 0 without block scales, or with one for a whole row
    scale_dtype: str | None  # of a quantised weight's scales; None for any other weight
    scale_rows: int  # rows of a quantised weight that share a scale
    zero_points: bool  # a quantised weight has one beside each scale
    groups: int  # 0 for a plain product
    kind: Kind = field(init=False, repr=False, compare=False)
    # The fields as a plain tuple, which hashes without running Python code.
    _key: tuple[int, int, int, int, int, Kind] = field(init=False, repr=False, compare=False)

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
        scale_dtype: object = None,
        scale_rows: int | None = None,
        zero_points: bool = False,
        groups: int = 0,
    ) -> None:
        sizes = (_size("m", m), _size("n", n), _size("k", k), _size("batch", batch))
        kind = _kind(dtype, w_dtype, out_dtype, sparse, layout, fast_accumulate, scale_block)
        kind = _with_scales(kind, scale_dtype, scale_rows, _flag("zero_points", zero_points))
        if groups := _size("groups", groups):
            if sizes[3] != 1:
                raise UnsupportedError("A product has a batch or groups, not both.")
            kind = kind._replace(grouped=True)
        self._fill(sizes, kind, groups)

    @classmethod
    def _of(cls, kind: Kind, sizes: Sequence[int], groups: int = 0) -> "Problem":
        """Makes a problem from an m, n, k and batch that are known to be good."""
        problem = object.__new__(cls)
        problem._fill(sizes, kind, groups)
        return problem

    def _with_m(self, m: int) -> "Problem":
        """Changes m to a value that is known to be good."""
        problem, fields = object.__new__(Problem), self.__dict__.copy()
        fields["m"], fields["_key"] = m, (m, *self._key[1:])
        object.__setattr__(problem, "__dict__", fields)
        return problem

    def _fill(self, sizes: Sequence[int], kind: Kind, groups: int) -> None:
        m, n, k, batch = sizes
        values = (
            *(m, n, k, kind.x.name, kind.sparse, batch, kind.w.name, kind.out.name, kind.layout, kind.fast_accumulate),
            *(kind.scale_block, kind.scale and kind.scale.name, kind.scale_rows, kind.zero_points, groups),
            *(kind, (m, n, k, batch, groups, kind)),
        )
        object.__setattr__(self, "__dict__", dict(zip(self.__dataclass_fields__, values)))  # noqa: B905  (quicker)

    def __setstate__(self, state: list[Any]) -> None:
        """Reads the first form of pickle: a list of the fields, which ends with the sizes and the kind."""
        *sizes, kind = state[-1]
        self._fill(sizes, _with_scales(kind, None, None, False), 0)

    def __reduce__(self) -> tuple[object, ...]:
        return _from_fields, (self.to_dict(),)

    @property
    def flops(self) -> int:
        """Counts the operations of the dense product, so that dense and sparse rates compare."""
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def weights(self) -> float:
        """Gives how many weight matrices are read: the batch, or the groups that are expected to get any rows."""
        return filled_groups(self.m, self.groups) if self.groups else self.batch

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
            " with zero points" * self.zero_points,
            f", rows in {self.groups} groups" * kind.grouped,
        )
        return "".join(words)

    __match_args__ = ("m", "n", "k", "dtype", "sparse")


def filled_groups(m: Any, groups: Any) -> Any:
    """Gives the expected count of groups that get any of m rows. It takes numbers or arrays.

    Routing is skewed, so the groups' shares are taken to follow a gamma distribution of shape 4, whose standard
    deviation is half its mean. The first row always fills a group.
    """
    spread = 1 + (m - 1) * (m > 0) / (4 * groups)
    return groups - (groups - 1) / (spread * spread * spread * spread)


def _from_fields(fields: dict[str, Any]) -> Problem:
    return Problem(**fields)


def default_output(dtype: DType) -> DType:
    """Gives the type of a product's result, unless another is asked for."""
    if dtype in (dtypes.INT8, dtypes.INT4):
        return dtypes.INT32
    return dtypes.BF16 if dtype.bits <= 8 else dtypes.FP32 if dtype is dtypes.TF32 else dtype


def _kind(dtype: object, w_dtype: object, out_dtype: object, sparse: Any, layout: Any, fast: Any, block: Any) -> Kind:
    x = as_dtype(dtype, dtypes.ALL)
    w = x if w_dtype is None else as_dtype(w_dtype, dtypes.ALL)
    if w is not x and not _is_narrow(x, w) and not any(x in group and w in group for group in _MIXABLE):
        raise InputTypeError(
            f"x is {x} but w is {w}; only floats of 8 bits or fewer can be mixed, "
            "or bf16 or fp16 with a weight in int4, e2m1, int8 or e4m3."
        )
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


def _is_narrow(x: DType, w: DType) -> bool:
    return x in (dtypes.BF16, dtypes.FP16) and w in (dtypes.INT4, dtypes.E2M1, dtypes.INT8, dtypes.E4M3)


def _with_scales(kind: Kind, scale_dtype: object, rows: int | None, zero_points: bool) -> Kind:
    """Describes a quantised weight's scales. What the caller leaves out is as the usual checkpoints have it."""
    as_checkpoints = kind.scale_block == 128 and kind.w_is_k_major and not kind.sparse
    in_fp8 = kind.x is kind.w is dtypes.E4M3 and (as_checkpoints or scale_dtype is not None)
    if not (in_fp8 or _is_narrow(kind.x, kind.w)):
        if scale_dtype is not None or rows not in (None, 1) or zero_points:
            raise InputError(f"scale_dtype, scale_rows and zero_points need a quantised weight, not {kind.w}.")
        return kind
    if kind.sparse or not kind.w_is_k_major:
        raise UnsupportedError("A quantised weight is dense and lies along k, so it takes the layout 'nt' or 'tt'.")
    blocks = (128, 0) if in_fp8 else (16, 32, 64, 128, 0)
    if kind.scale_block not in blocks:
        raise UnsupportedError(f"scale_block must be one of {blocks} for {kind.x} by {kind.w}, not {kind.scale_block}.")
    can_share = kind.w is dtypes.E4M3 and kind.scale_block == 128
    rows = (128 if can_share else 1) if rows is None else _size("scale_rows", rows)
    if rows != 1 and not (can_share and rows == 128):
        raise UnsupportedError(f"scale_rows must be 1, or 128 for e4m3 in blocks of 128, not {rows}.")
    if zero_points and kind.w not in (dtypes.INT4, dtypes.INT8):
        raise InputError(f"Only integer weights have zero points, not {kind.w}.")
    usual = {dtypes.E4M3: dtypes.FP32, dtypes.E2M1: dtypes.E4M3 if kind.scale_block == 16 else dtypes.E8M0}
    scale = usual.get(kind.w, kind.x) if scale_dtype is None else as_dtype(scale_dtype, dtypes.SCALES)
    return kind._replace(scale=scale, scale_rows=rows, zero_points=zero_points, fast_accumulate=False)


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
    """The limits are what the caller rules out, whatever it costs."""

    sm_budget: int | None = None  # the most SMs that the kernel may occupy
    batch_invariant: bool = False  # a row's bits must not depend on m
    workspace: bool = True  # False if the caller has no allocator to give a kernel scratch memory
    gathers: bool = False  # the rows of x come through an index
