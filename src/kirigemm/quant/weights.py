"""Rounds a weight to the nearest value of a quantised format."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kirigemm.arithmetic import round_up
from kirigemm.dtypes import E2M1, E4M3, E8M0, FP16, FP32, INT4, INT8, DType, as_dtype
from kirigemm.errors import InputError, InputTypeError, UnsupportedError, unknown_name
from kirigemm.formats.quantized import GROUP_COLUMNS, Encoding
from kirigemm.problem import MAX_SIZE
from kirigemm.quant import _device, _origin
from kirigemm.quant._namespace import Namespace, namespace_of
from kirigemm.quant._numbers import INT4_ZERO, LARGEST, WIDE, any_not_finite, divide, narrow, widen
from kirigemm.quant._parts import Parts, in_groups, row_scales
from kirigemm.quant.matrix import QuantizedMatrix, packed
from kirigemm.runtime import libraries
from kirigemm.runtime.eager import eager
from kirigemm.runtime.frozen_copies import cuts_gradient


class _Recipe(NamedTuple):
    code: DType
    scale: DType | None  # None stands for the weight's own type
    group_columns: tuple[int, ...]  # the first is the default
    group_rows: int = 1


_RECIPES = {
    "int4": _Recipe(INT4, None, (128, *GROUP_COLUMNS)),
    "int8": _Recipe(INT8, None, (0, *GROUP_COLUMNS)),
    "fp8": _Recipe(E4M3, FP32, (0, *GROUP_COLUMNS)),
    "fp8_block": _Recipe(E4M3, FP32, (128,), 128),
    "mxfp4": _Recipe(E2M1, E8M0, (32,)),
    "nvfp4": _Recipe(E2M1, E4M3, (16,)),
}
FORMATS = tuple(_RECIPES)

# No scale is smaller, so a weight that is subnormal in fp32 rounds to zero whether or not the library flushes it.
_LEAST_SCALE = 2.0**-100


@eager
def quantize(w: Any, format: str, *, group_size: int | None = None, zero_points: bool = False) -> QuantizedMatrix:
    """Rounds `w[n, k]` or a stack `w[e, n, k]` to nearest, on its own device. NaN or infinity is an error.

    `format` is "int4", "int8", "fp8", "fp8_block", "mxfp4" or "nvfp4". The first three take `group_size`, the columns
    that share a scale: 16, 32, 64, 128, or -1 for a whole row. It is 128 for "int4" and a row for the others unless
    given. `zero_points` lets an integer group's range be lopsided.

    No gradient reaches `w`. If autograd follows it, the backward pass or the optimizer's step that misses it raises.
    """
    if isinstance(w, QuantizedMatrix):
        raise InputTypeError("w is quantised already. To round it again, pass w.to_dense().")
    array = libraries.describe(w, "w")
    dtype = as_dtype(array.dtype, WIDE)
    if len(array.shape) not in (2, 3) or 0 in array.shape:
        raise InputError(f"w must be [n, k] or [e, n, k] with no size of 0, but has shape {array.shape}.")
    if max(array.shape) > MAX_SIZE:
        raise UnsupportedError(f"w has shape {array.shape}, past the limit of {MAX_SIZE:,} a side.")
    encoding = encoding_for(format, dtype, array.shape[-1], group_size, zero_points)
    _device.refuse_capture("quantize", array)
    with namespace_of(array) as xp:
        *stack, n, _ = array.shape
        # NVFP4's checkpoints hold the reciprocal of the row factor, which rounding fills in for each matrix.
        global_scales = np.ones((*stack, 1), np.float32)
        matrices = (_rounded(xp, xp.bits(array)[i], dtype, encoding, global_scales[i]) for i in np.ndindex(*stack))
        matrix = packed(xp, matrices, array.shape, encoding)
    origin = _origin.standard(encoding, n, global_scales if encoding.row_factors else None)
    return replace(matrix, dtype=dtype.name, origins=(origin,), _cuts_gradient=cuts_gradient(array))


def encoding_for(format: object, dtype: DType, k: int, group_size: Any, zero_points: object) -> Encoding:
    if not isinstance(format, str) or format not in _RECIPES:
        raise unknown_name("quantised format", format, _RECIPES)
    recipe = _RECIPES[format]
    if isinstance(group_size, bool) or not isinstance(group_size, int | np.integer | None):
        raise InputTypeError(f"group_size must be an integer, not {group_size!r}.")
    columns = recipe.group_columns[0] if group_size is None else int(group_size)
    if columns in (-1, k) and columns not in recipe.group_columns:
        columns = 0
    if columns not in recipe.group_columns:
        sizes = ", ".join(str(size or "-1 for a whole row") for size in dict.fromkeys(recipe.group_columns))
        raise UnsupportedError(f"{format} cannot have a group_size of {group_size}. It takes {sizes}.")
    if not isinstance(zero_points, bool):
        raise InputTypeError(f"zero_points must be True or False, not {zero_points!r}.")
    if zero_points and recipe.code not in (INT4, INT8):
        raise InputError(f"Only int4 and int8 have zero points, not {format}.")
    if recipe.code is E2M1 and k % 2:
        raise UnsupportedError(f"{format} packs columns in pairs, so k must be even, not {k}.")
    scale = recipe.scale or dtype
    return Encoding(recipe.code, scale, columns, recipe.group_rows, zero_points, row_factors=scale is E4M3)


def _rounded(xp: Namespace, bits: Any, dtype: DType, encoding: Encoding, global_scale: NDArray[np.float32]) -> Parts:
    """Finds the scales in one pass over the matrix. The codes are worked out in a second, as they are packed."""
    n, k = bits.shape

    def groups(rows: slice) -> Any:
        return widen(xp, in_groups(xp, bits[rows], encoding.group_columns), dtype)

    # How far each group reaches on either side of zero.
    above, below = (xp.empty((n, encoding.groups(k)), "float32") for _ in range(2))
    for rows in xp.bands(n, 4 * k):
        values = groups(rows)
        above[rows], below[rows] = xp.module.amax(values, 2), -xp.module.amin(values, 2)
    if any_not_finite(xp.view(xp.module.maximum(above, below), "int32"), FP32):
        raise InputError("w holds NaN or infinity, which no quantised format can.")
    above, below = (abs(xp.module.clip(side, 0.0, None)) for side in (above, below))

    zeros = factors = None
    if encoding.code in (INT4, INT8):
        scales, zeros = _integer_scales(xp, above, below, encoding)
    else:
        scales = _float_scales(xp, xp.module.maximum(above, below), dtype, encoding, global_scale)
        factors = xp.full((n,), float(np.float32(1) / global_scale[0]), "float32") if encoding.row_factors else None

    def codes(rows: slice) -> Any:
        steps = widen(xp, row_scales(xp, scales, encoding, rows), encoding.scale)[..., None]
        quotients = groups(rows) / (steps if factors is None else steps * factors[:1])
        if encoding.code in (INT4, INT8):
            most = xp.module.floor(xp.full((1,), LARGEST[dtype], "float32") / steps)  # more would expand to infinity
            levels = xp.module.clip(xp.module.round(quotients), -most, most)
            rounded = _integer_codes(xp, levels if zeros is None else levels + zeros[rows, :, None], encoding.code)
        else:
            rounded = narrow(xp, quotients, encoding.code)
        return rounded.reshape(len(rounded), -1)[:, :k]

    zero_codes = None if zeros is None else _integer_codes(xp, zeros, encoding.code)
    return Parts(encoding, n, k, codes, scales, zero_codes, factors)


def _integer_scales(xp: Namespace, above: Any, below: Any, encoding: Encoding) -> tuple[Any, Any]:
    """Gives the bits of the least scales that clip nothing, and the zero points as signed floats."""
    half = 2 ** (encoding.code.bits - 1)
    if encoding.zero_points:
        exact = divide(xp, above * 0.5 + below * 0.5, half - 0.5)
    else:
        exact = xp.module.maximum(divide(xp, above, half - 1), below * (1 / half))
    exact = xp.module.clip(exact, _LEAST_SCALE, None)
    scales = narrow(xp, exact, encoding.scale)
    scales = xp.module.where(widen(xp, scales, encoding.scale) < exact, scales + 1, scales)
    if not encoding.zero_points:
        return scales, None
    return scales, xp.module.clip(xp.module.round(below / widen(xp, scales, encoding.scale)) - half, -half, half - 1)


def _integer_codes(xp: Namespace, levels: Any, code: DType) -> Any:
    half = 2 ** (code.bits - 1)
    signed = xp.cast(xp.module.clip(levels, -half, half - 1), "int8")
    return xp.view(signed + INT4_ZERO if code is INT4 else signed, "uint8")


def _float_scales(
    xp: Namespace, sizes: Any, dtype: DType, encoding: Encoding, global_scale: NDArray[np.float32]
) -> Any:
    """Gives the bits of the scales, from each group's largest magnitude."""
    n, groups = sizes.shape
    if encoding.scale is E8M0:
        # The largest magnitude comes to lie from 3.5 to 7, and 6 times the scale is finite in the weight's type.
        exponents = (xp.view(xp.module.clip(sizes, 4 * _LEAST_SCALE, 2.0**127), "int32") + (1 << 21) >> 23) - 2
        return xp.cast(xp.module.clip(exponents, 0, 127 + (13 if dtype is FP16 else 125)), "uint8")
    if encoding.group_rows > 1:
        blocks = xp.padded(sizes, (round_up(n, encoding.group_rows), groups))
        sizes = xp.module.amax(blocks.reshape(-1, encoding.group_rows, groups), 1)
    exact = xp.module.clip(divide(xp, sizes, LARGEST[encoding.code]), _LEAST_SCALE, None)
    if encoding.scale is FP32:
        return narrow(xp, exact, FP32)
    global_scale[0] = np.float32(LARGEST[E4M3]) / np.float32(float(exact.max()))
    return xp.module.clip(narrow(xp, exact * float(global_scale[0]), E4M3), 1, None)
