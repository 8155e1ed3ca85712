"""`check` reads the arguments of a grouped product, and refuses the wrong ones before anything is written."""

from typing import Any

import numpy as np

from kirigemm import dtypes
from kirigemm.dispatch.call import FIELDS, GroupedCall
from kirigemm.dispatch.matrices import Matrices, kind_of, read_matrices
from kirigemm.dispatch.operands import Checked, check_places, out_dtype
from kirigemm.dispatch.terms import (
    Result,
    are_block_scales,
    block_scales,
    element_type,
    number_or_array,
    read_activation,
    read_array,
    scale_hint,
    view_of,
)
from kirigemm.dtypes import DType
from kirigemm.errors import InputError, InputTypeError, UnsupportedError
from kirigemm.kernels import families
from kirigemm.kernels.gemm import MAX_GROUPS, Exponents, Groups, Slot, View, check_sums_fit, scalars, split_product
from kirigemm.lowering.product import Product
from kirigemm.problem import Kind, _flag, _size
from kirigemm.runtime.arrays import Array


def check(call: GroupedCall) -> Checked:
    if call.config is not None:
        families.of_config(call.config)
    x, w = read_rows(call.x), read_stack(call.w, "w")
    if x.k != w.k:
        raise InputError(f"Cannot multiply {x} by {w}: their last dimensions differ.{transpose_hint(w, x.k)}")
    ends = read_indices(call.ends, "ends")
    if ends.shape != w.shape[:1]:
        raise InputError(
            f"ends has shape {ends.shape}, but must hold one end for each of the {w.shape[0]} groups of w."
        )
    out = None if call.out is None else read_array(call.out, "out")
    flags = _flag("tf32", call.tf32), _flag("fast_accumulate", call.fast_accumulate)
    kind = kind_of(x, w, out_dtype(call, x.dtype, out), *flags)
    product = product_of(kind, x.rows, w, view_of(kind.x, x.array.address, x.shape, x.strides, 1), out)

    arrays, slots, numbers = {"x": x.array, "w": w.array, "ends": ends}, dict(FIELDS[GroupedCall].slots), []
    for name in ("scale_a", "scale_b", "bias"):
        term = None if (given := getattr(call, name)) is None else number_or_array(given, name)
        if isinstance(term, Array):
            arrays[name] = term
            slots[name], view = _row_scales(term, x, w) if name == "scale_a" else (slots[name], by_group(term, name, w))
            product = product.with_views({slots[name]: view})
        elif term is not None:
            numbers.append(term)
    arrays |= {"out": out} if out else {}
    check_places(call, arrays, (x.rows, w.rows))
    if ends.device is None:
        _check_ends(ends, x.rows)

    alpha, exponent = split_product(numbers)
    (stride,) = ends.strides
    product = product._replace(
        scalars=bool(numbers),
        exponents=Exponents(exponent),
        activation=read_activation(call.activation),
        groups=Groups(ends_are_wide=ends.element_bytes == 8, ends_stride=stride if w.shape[0] > 1 else 1),
    )
    by_slot = {slots[name]: array for name, array in arrays.items()}
    return Checked(product, (x.rows, w.rows), by_slot, slots, scalars(alpha, 1) if numbers else 0, x.array)


def read_rows(value: Any) -> Matrices:
    x = read_matrices(value, "x", k_last=True)
    if x.is_encoded:
        raise UnsupportedError("x must be dense; only the weights may be sparse or quantised.")
    if len(x.given_shape) != 2:
        raise InputError(f"x must have two dimensions, but has shape {x.given_shape}. Flatten its leading ones.")
    return x


def read_stack(value: Any, name: str) -> Matrices:
    """Reads one weight for each group."""
    w = read_matrices(value, name, k_last=True)
    if len(w.given_shape) != 3 or not w.shape[0]:
        raise InputError(f"{name} must be a stack [e, n, k] of one matrix or more, but has shape {w.given_shape}.")
    if w.shape[0] > MAX_GROUPS:
        raise UnsupportedError(f"{name} holds {w.shape[0]:,} matrices, past the limit of {MAX_GROUPS:,}.")
    return w


def read_indices(value: Any, name: str) -> Array:
    array = read_array(value, name)
    if array.dtype not in ("int32", "int64"):
        raise InputTypeError(f"{name} must hold int32 or int64, not {array.dtype}.")
    return array


def transpose_hint(w: Matrices, k: int) -> str:
    return f" If {w.name} is held as [e, k, n], pass {w.name}.mT, which copies nothing." * (w.rows == k)


def product_of(kind: Kind, m: int, w: Matrices, x: View, out: Array | None = None) -> Product:
    """Describes a grouped product with no epilogue. Without `out`, its output is contiguous."""
    sizes = _size("m", m), _size("n", w.rows), _size("k", w.k)
    check_sums_fit(kind, w.k)
    views = {
        Slot.X: x,
        Slot.W: view_of(kind.w, 0 if w.is_encoded else w.array.address, w.shape, w.strides, 1),
        Slot.OUT: matrix_view(kind.out, (m, w.rows), out),
    }
    return Product(kind._replace(grouped=True), *sizes, w.shape[:1], views, encoding=w.encoding)


def matrix_view(dtype: DType, shape: tuple[int, int], array: Array | None) -> View:
    """Describes a matrix that all groups share. One that is absent, or of another shape, is taken as contiguous."""
    if array is None or array.shape != shape:
        return view_of(dtype, 0, shape, (shape[1], 1), 1)
    return view_of(dtype, array.address, shape, array.strides, 1)


def by_group(array: Array, name: str, w: Matrices) -> View:
    """Describes a vector that broadcasts against [e, n]."""
    groups, n, _ = w.shape
    shape, strides = (1, 1, *array.shape)[-2:], (0, 0, *array.strides)[-2:]
    if len(array.shape) > 2 or shape[0] not in (1, groups) or shape[1] not in (1, n):
        hint = f" For one value a group, pass {name}[:, None]." * (array.shape == (groups,))
        hint = scale_hint(name, array.shape) if len(array.shape) > 2 else hint
        raise InputError(
            f"{name} of shape {array.shape} does not broadcast to the groups and rows of {w.name}, {(groups, n)}.{hint}"
        )
    dtype = element_type(array, name, dtypes.OUTPUTS)
    return view_of(dtype, array.address, (shape[0], 1, shape[1]), (strides[0], 0, strides[1]), 1)


def _row_scales(array: Array, x: Matrices, w: Matrices) -> tuple[Slot, View]:
    if w.encoding and x.dtype is dtypes.E4M3 and are_block_scales(array.shape, x.given_shape):
        return Slot.X_SCALES, block_scales(array, x.given_shape, Result(w.shape[:1], x.rows, w.rows, True, True))
    rows, columns = (*array.shape, 1, 1)[:2]
    if len(array.shape) > 2 or rows not in (1, x.rows) or columns != 1:
        raise InputError(
            f"scale_a of shape {array.shape} must have one scale, or one for each of the {x.rows} rows of x. "
            "Scales for blocks of a row need an e4m3 x and an FP8 weight from kg.quant."
        )
    dtype = element_type(array, "scale_a", dtypes.OUTPUTS)
    return Slot.SCALE_X, view_of(dtype, array.address, (rows, 1), ((*array.strides, 0)[0], 0), 1)


def _check_ends(ends: Array, rows: int) -> None:
    values = ends.numpy()
    starts = np.concatenate(([0], values[:-1]))
    for group in np.flatnonzero((values < starts) | (values > rows))[:1]:
        raise InputError(
            f"ends[{group}] is {values[group]:,}, but must lie between the group's start, {starts[group]:,}, and the "
            f"{rows:,} rows of x. Ends are running totals of the groups' sizes, with no leading zero."
        )
