"""These read the epilogue's arguments, and lay each against the result."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kirigemm import dtypes
from kirigemm.activation import Activation
from kirigemm.arithmetic import ceil_div
from kirigemm.dispatch.call import FACTORS, Call
from kirigemm.dtypes import DType, as_dtype
from kirigemm.errors import InputError, InputTypeError, UnsupportedError
from kirigemm.kernels.gemm import ALIGNMENT_BYTES, TERMS, X_SCALE_COLUMNS, Exponents, Slot, View, scalars, split_product
from kirigemm.runtime.arrays import Array, contiguous_strides, describe

_TERMS = tuple(slot.keyword for slot in TERMS if slot.keyword)
_LARGEST_BETA = 1e74  # about the most that two floats hold

Sizes = tuple[int, ...]


class Result(NamedTuple):
    """These are the result's dimensions. A 1-D operand gives it none, though the product has one of size 1."""

    batch_shape: Sizes
    m: int
    n: int
    has_m: bool
    has_n: bool

    @property
    def shape(self) -> Sizes:
        return self.batch_shape + (self.m,) * self.has_m + (self.n,) * self.has_n

    def view(self, dtype: DType, address: int, shape: Sizes, strides: Sizes) -> View:
        """Describes an array that broadcasts against `self.shape`."""
        if not self.has_n:
            shape, strides = (*shape, 1), (*strides, 0)
        if not self.has_m:
            shape, strides = (*shape[:-1], 1, *shape[-1:]), (*strides[:-1], 0, *strides[-1:])
        return view_of(dtype, address, shape, strides, len(self.batch_shape))


@dataclass(slots=True)
class Terms:
    """These hold what the epilogue's arguments come to, by keyword."""

    arrays: dict[str, Array] = field(default_factory=dict)
    views: dict[str, View] = field(default_factory=dict)
    scalars: int | None = None  # their word, if any term is a number
    exponents: Exponents = field(default_factory=Exponents)
    slots: dict[str, Slot] = field(default_factory=dict)  # of those that do not take their usual one


def view_of(dtype: DType, address: int, shape: Sizes, strides: Sizes, batch_dims: int) -> View:
    """Describes an array whose last two dimensions are a matrix's. Those that it lacks are broadcast."""
    used = [0] * (batch_dims + 2) + [stride * (size > 1) for size, stride in zip(shape, strides, strict=True)]
    return View(dtype, (used[-2], used[-1]), tuple(used[-2 - batch_dims : -2]), address % ALIGNMENT_BYTES == 0)


def read_array(value: object, name: str) -> Array:
    array = describe(value, name)
    if array.tracks_grad():
        raise UnsupportedError(
            f"{name} requires grad, but this call records nothing for autograd, so its gradient would be lost. "
            f"Call it under torch.no_grad() or torch.inference_mode(), or pass {name}.detach()."
        )
    return array


def element_type(array: Array, name: str, among: Sequence[DType]) -> DType:
    try:
        return as_dtype(array.dtype, among)
    except UnsupportedError as error:
        raise UnsupportedError(f"{name}: {error}") from None


def read_activation(value: object) -> Activation | None:
    if value is None or isinstance(value, Activation):
        return value
    if not isinstance(value, str):
        raise InputTypeError(f"activation must be a name such as 'gelu', or a kirigemm.Activation, not {value!r}.")
    return Activation(value)


def read_terms(call: Call, result: Result, a_shape: Sizes, takes_block_scales: bool) -> Terms:
    if call.beta is not None and call.c is None:
        raise InputError("beta multiplies c, but there is no c.")
    terms, values = Terms(), {}
    for name in _TERMS:
        if (given := getattr(call, name)) is None:
            continue
        term = number_or_array(given, name)
        if not isinstance(term, Array):
            values[name] = term
            continue
        terms.arrays[name] = term
        if name == "scale_a" and takes_block_scales and are_block_scales(term.shape, a_shape):
            terms.views[name], terms.slots[name] = block_scales(term, a_shape, result), Slot.X_SCALES
            continue
        view = terms.views[name] = _view(term, name, result, call.linear)
        if name != "c" and 0 not in view.strides:
            if name != "bias" or call.c is not None:
                raise UnsupportedError(
                    f"{name} of shape {term.shape} varies along both the rows and the columns of the result, but may "
                    f"vary along only one.{scale_hint(name, term.shape)}"
                )
            terms.slots |= {"bias": Slot.C, "c": Slot.BIAS}  # a bias that is a whole matrix is added as `c` is
    if values:
        if _LARGEST_BETA <= abs(number := values.pop("beta", 1.0)) < math.inf:
            raise InputError(f"beta is {number:g}, but must be smaller than {_LARGEST_BETA:g}.")
        beta, beta_exponent = split_product([number], most_steps=2)
        alpha, alpha_exponent = split_product(list(values.values()))
        terms.scalars, terms.exponents = scalars(alpha, beta), Exponents(alpha_exponent, beta_exponent)
    return terms


def number_or_array(value: Any, name: str) -> float | Array:
    """Reads a term. As in torch, a 0-d array on the host counts as a number, wherever the operands are."""
    if name not in FACTORS:
        return read_array(value, name)
    if isinstance(value, np.generic):
        value = np.asarray(value)
    if not isinstance(value, numbers.Number):
        array = read_array(value, name)
        if array.shape or array.device is not None:
            return array
        value = array.numpy().item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputTypeError(f"{name} must be a real number or an array, not {value!r}.")
    try:
        return float(value)
    except OverflowError:
        raise InputError(f"{name} is too large for a float.") from None


def _view(array: Array, name: str, result: Result, linear: bool) -> View:
    dtype, shape, strides = element_type(array, name, dtypes.OUTPUTS), array.shape, array.strides
    if name in ("scale_a", "scale_b"):
        whole = (*result.batch_shape, result.m, result.n)
        scale_shape, scale_strides = _as_scale(shape, strides, name, whole, linear)
        if _broadcasts(scale_shape, whole):
            return view_of(dtype, array.address, scale_shape, scale_strides, len(result.batch_shape))
        if scale_shape != shape and result.has_m and result.has_n:
            side, count = ("row", result.m) if name == "scale_a" else ("column", result.n)
            wanted = f"one scale for each {side} of the result: {count}"
            raise InputError(f"{name} of shape {shape} must have {wanted}.{scale_hint(name, shape)}")
    if not _broadcasts(shape, result.shape):
        hint = scale_hint(name, shape)
        raise InputError(f"{name} of shape {shape} does not broadcast to the result's shape, {result.shape}.{hint}")
    return result.view(dtype, array.address, shape, strides)


def are_block_scales(shape: Sizes, x_shape: Sizes) -> bool:
    """Tells whether a `scale_a` has a scale for each block of each row of x. The rows may be flattened into one."""
    *leading, k = x_shape
    blocks = ceil_div(k, X_SCALE_COLUMNS)
    return blocks > 1 and shape in ((*leading, blocks), (math.prod(leading), blocks))


def block_scales(array: Array, x_shape: Sizes, result: Result) -> View:
    leading, blocks = x_shape[:-1], array.shape[-1]
    if array.dtype != dtypes.FP32.array_name:
        raise InputTypeError(f"scale_a is {array.dtype}, but the scales of x's blocks must be float32.")
    strides = array.strides
    if len(strides) != len(x_shape):
        row_stride, block_stride = strides
        strides = (*(row_stride * each for each in contiguous_strides(leading)), block_stride)
    return view_of(dtypes.FP32, array.address, (*leading, blocks), strides, len(result.batch_shape))


def scale_hint(name: str, shape: Sizes) -> str:
    """Says where block scales belong, if a scale that was refused may be such."""
    if name not in ("scale_a", "scale_b") or len(shape) < 2 or max(shape[-2:]) == 1:
        return ""
    if name == "scale_b":
        return (
            " Block scales belong to the weight: make it a QuantizedMatrix with kg.quant.from_checkpoint. Those of x "
            "are scale_a, with x as the first operand."
        )
    return (
        f" Block scales of x have the shape [..., m, ceil(k / {X_SCALE_COLUMNS})], and need an e4m3 x and an FP8 "
        "weight from kg.quant."
    )


def _as_scale(shape: Sizes, strides: Sizes, name: str, whole: Sizes, linear: bool) -> tuple[Sizes, Sizes]:
    """A scale may also be shaped after its own operand, with a value for each of that one's rows."""
    if name == "scale_b":
        if linear and len(shape) > 1 and shape[-1] == 1:
            return (*shape[:-2], 1, shape[-2]), (*strides[:-2], 0, strides[-2])
    elif shape and shape[1:] in ((), (1,)):
        rows = whole[:-1] if shape[0] == math.prod(whole[:-1]) else shape[:1]  # leading dimensions may be flattened
        return (*rows, 1), (*(strides[0] * math.prod(rows[dim + 1 :]) for dim in range(len(rows))), 0)
    return shape, strides


def _broadcasts(shape: Sizes, target: Sizes) -> bool:
    """Says whether one shape broadcasts to another. Further leading dimensions of size 1 do no harm."""
    padded = (1,) * (len(shape) - len(target)) + target
    return all(size in (1, wanted) for size, wanted in zip(reversed(shape), reversed(padded), strict=False))
