"""`check` reads the arguments of an expert layer, and refuses the wrong ones before anything is written."""

import dataclasses
import math
import numbers
from typing import Any

import numpy as np

from kirigemm import dtypes
from kirigemm.activation import Activation
from kirigemm.dispatch import grouped
from kirigemm.dispatch.call import FIELDS, ExpertsCall
from kirigemm.dispatch.matrices import Matrices, kind_of, takes_fp8
from kirigemm.dispatch.operands import Checked, check_places
from kirigemm.dispatch.terms import element_type, read_activation, read_array, view_of
from kirigemm.errors import InputError, InputTypeError, UnsupportedError
from kirigemm.kernels.gemm import Gate, Slot
from kirigemm.lowering.experts import ExpertLayer, ExpertsConfig
from kirigemm.lowering.product import Product
from kirigemm.problem import _flag, _size
from kirigemm.runtime.arrays import Array

_FLOATS = (dtypes.BF16, dtypes.FP16, dtypes.FP32)


def check(call: ExpertsCall) -> Checked:
    if call.config is not None and not isinstance(call.config, ExpertsConfig):
        raise InputTypeError(f"config must be a kirigemm.ExpertsConfig, not {call.config!r}.")
    x = grouped.read_rows(call.x)
    dtype = element_type(x.array, "x", _FLOATS)
    gate_up, down = grouped.read_stack(call.gate_up, "gate_up"), grouped.read_stack(call.down, "down")
    activation = read_activation(call.activation)
    gate = read_gate(call.gate, activation)
    _check_shapes(x, gate_up, down, gate)
    ids, weights = (
        grouped.read_indices(call.expert_ids, "expert_ids"),
        read_array(call.routing_weights, "routing_weights"),
    )
    if len(ids.shape) != 2 or ids.shape[0] != x.rows or not ids.shape[1]:
        raise InputError(
            f"expert_ids has shape {ids.shape}, but must have a row of one id or more for each of x's {x.rows} tokens."
        )
    if weights.shape != ids.shape:
        raise InputError(f"routing_weights has shape {weights.shape}, but expert_ids has shape {ids.shape}.")

    given = {name: getattr(call, name) for name in ("out", "gate_up_bias", "down_bias")}
    arrays = {"x": x.array, "gate_up": gate_up.array, "down": down.array, "expert_ids": ids, "routing_weights": weights}
    arrays |= {name: read_array(value, name) for name, value in given.items() if value is not None}
    shape, out = (x.rows, down.rows), arrays.get("out")
    if out and out.dtype != x.array.dtype:
        raise InputTypeError(f"out is {out.dtype}, but the result has the type of x, {x.array.dtype}.")
    check_places(call, arrays, shape)
    if ids.device is None:
        _check_ids(ids)

    quantizes, slots = (
        _flag("quantize_activations", call.quantize_activations),
        _size("tokens x top_k", math.prod(ids.shape)),
    )
    first, second = (_product(x, w, arrays.get(f"{w.name}_bias"), slots, quantizes) for w in (gate_up, down))
    layer = ExpertLayer(
        gate_up=first._replace(activation=activation or (gate and Activation("identity")), gate=gate),
        down=second,
        tokens=x.rows,
        top_k=ids.shape[1],
        x=grouped.matrix_view(dtype, (x.rows, x.k), x.array),
        id_bytes=ids.element_bytes,
        id_strides=view_of(dtypes.INT32, 0, ids.shape, ids.strides, 0).strides,
        routing_weights=view_of(
            element_type(weights, "routing_weights", _FLOATS), 0, weights.shape, weights.strides, 0
        ),
        out=grouped.matrix_view(dtype, shape, out),
    )
    table = FIELDS[ExpertsCall].slots
    return Checked(layer, shape, {table[name]: array for name, array in arrays.items()}, table, 0, x.array)


def read_gate(gate: Any, activation: Activation | None) -> Gate | None:
    if gate is None:
        return None
    if not isinstance(gate, Gate):
        raise InputTypeError(f"gate must be a kirigemm.Gate or None, not {gate!r}.")
    for name in ("limit", "up_offset", "slope"):
        value = getattr(gate, name)
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise InputTypeError(f"A gate's {name} must be a number, not {value!r}.")
        if not (float(value) > 0 if name == "limit" else abs(float(value)) < 1e38):
            raise InputError(f"A gate's {name} must be {'positive' if name == 'limit' else 'finite'}, not {value}.")
    if gate.slope != 1 and (activation is None or activation.name != "silu"):
        raise InputError("A gate's slope belongs to SiLU, and no other activation takes one.")
    return Gate(_flag("interleaved", gate.interleaved), float(gate.limit), float(gate.up_offset), float(gate.slope))


def _check_shapes(x: Matrices, gate_up: Matrices, down: Matrices, gate: Gate | None) -> None:
    if gate_up.k != x.k:
        hint = grouped.transpose_hint(gate_up, x.k)
        raise InputError(
            f"Cannot multiply {x} by {gate_up}: their last dimensions differ.{hint}{' So with down.' * bool(hint)}"
        )
    if gate_up.shape[0] != down.shape[0]:
        raise InputError(f"gate_up holds {gate_up.shape[0]} experts, but down holds {down.shape[0]}.")
    if gate_up.rows != down.k * (2 if gate else 1):
        hint = " For experts with no gate, pass gate=None." * (gate_up.rows == down.k)
        raise InputError(
            f"{gate_up} must have {'two rows' if gate else 'one row'} for each column of {down}."
            f"{hint or grouped.transpose_hint(down, gate_up.rows // (2 if gate else 1))}"
        )
    if 0 in (x.k, down.k):
        raise UnsupportedError(
            f"An expert's two products must each sum over something, but these are {gate_up} and {down}."
        )


def _product(x: Matrices, w: Matrices, bias: Array | None, rows: int, quantizes: bool) -> Product:
    """Describes one of the two products. The layer settles where its input and its output lie."""
    if w.sparse and w.dtype is dtypes.FP32:
        raise UnsupportedError(f"{w.name} is sparse fp32, which a layer does not take. Compress it in bf16 or fp16.")
    kind = kind_of(x, w, x.dtype, False, False)
    if quantizes:
        if not (w.encoding and takes_fp8(w.encoding)):
            raise InputError(
                "quantize_activations needs FP8 weights from kg.quant, in groups of 128 or of a whole row and with "
                f"their columns in order, and {w.name} is not one."
            )
        kind = kind_of(dataclasses.replace(x, dtype=dtypes.E4M3), w, x.dtype, False, False)
    product = grouped.product_of(kind, rows, w, grouped.matrix_view(kind.x, (rows, w.k), None))
    return product.with_views({Slot.BIAS: grouped.by_group(bias, f"{w.name}_bias", w)} if bias else {})


def _check_ids(ids: Array) -> None:
    values = ids.numpy()
    for token, choice in np.argwhere(values < 0)[:1]:
        raise InputError(
            f"expert_ids[{token}, {choice}] is {values[token, choice]}, but an id must not be negative. "
            "To leave a choice out, give it the number of experts as its id."
        )
