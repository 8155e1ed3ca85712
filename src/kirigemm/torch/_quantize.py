"""`quantize` decides which layers to round, and takes each from dense to quantised."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from kirigemm import quant
from kirigemm.dtypes import BF16
from kirigemm.errors import InputError
from kirigemm.formats.quantized import GROUP_COLUMNS
from kirigemm.problem import _flag
from kirigemm.quant.weights import encoding_for
from kirigemm.torch._experts import stack_names
from kirigemm.torch._finishing import finish
from kirigemm.torch._frozen import FrozenWeight
from kirigemm.torch._layers import make_frozen, weight_of, weight_shape
from kirigemm.torch._report import LayerReport, Report, showing
from kirigemm.torch._survey import Layer, matching, survey


def quantize(
    model: nn.Module,
    format: str,
    *,
    group_size: int | None = None,
    zero_points: bool = False,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    progress: bool | Callable[[LayerReport], object] = True,
    precompile: bool = True,
) -> Report:
    """Rounds the weights of the model's linear layers and experts, in place and one at a time. This costs accuracy.

    `format`, `group_size` and `zero_points` are those of `kirigemm.quant.quantize`. Heads, routers and tied weights
    stay dense unless a pattern in `include` names them. So do PEFT's adapters, and layers in `exclude`. If this raises
    half-way, each weight is done or as it was.
    """
    layers, precompile = survey(model), _flag("precompile", precompile)
    encoding_for(format, BF16, 0, group_size, zero_points)  # which refuses wrong options
    asked = set(matching(include, layers, "include"))
    excluded = {layer.module for layer in matching(exclude, layers, "exclude")}
    reports: dict[Layer, LayerReport] = {}
    for layer in layers:
        reasons = (
            layer.obstacle or layer.why_kept_whole(),
            "excluded" if layer.module in excluded else None,
            None if layer in asked else layer.role or ("tied weight" if layer.tied else None),
        )
        if reason := next(filter(None, reasons), None):
            reports[layer] = layer.report("left", reason)
    chosen = [layer for layer in layers if layer not in reports]
    try:
        # A buffer made in inference mode could not be saved for a backward pass.
        with torch.inference_mode(False), showing(progress, len(chosen), "Quantising") as show:
            for layer in chosen:
                reports[layer] = _round(layer, format, group_size, zero_points)
                show(reports[layer])
    except BaseException:
        finish(model, False)
        raise
    finish(model, precompile)
    return Report(tuple(reports[layer] for layer in layers), format)


def _round(layer: Layer, format: str, group_size: int | None, zero_points: bool) -> LayerReport:
    """Quantises one weight, which changes only once nothing can fail."""
    weight = weight_of(layer.module, layer.attribute)
    if not weight.any():
        return layer.report("left", "its weight is all zeros")  # so it is yet to be trained
    if group_size is None and format == "int4":  # other tools refuse a row whose last group is partial
        inputs = _inputs(layer)
        group_size = max((size for size in GROUP_COLUMNS if size and inputs % size == 0), default=None)
    # A checkpoint holds gate and up apart, so no block may span both.
    apart = format == "fp8_block" and layer.attribute == "gate_up_proj" and weight.shape[-2] % 256
    try:
        options: dict[str, Any] = {"group_size": group_size, "zero_points": zero_points}
        pieces = [quant.quantize(piece, format, **options) for piece in weight.chunk(2 if apart else 1, -2)]
    except InputError as error:
        return layer.report("left", str(error).removesuffix("."))
    frozen = FrozenWeight(quant.concatenate(pieces) if apart else pieces[0], weight.dtype)
    error_of_weight = _error(weight, frozen.matrix)
    make_frozen(layer.module, layer.attribute, frozen)
    return layer.report("quantized", weight_error=error_of_weight)


def _inputs(layer: Layer) -> int:
    """Gives the count that a group must divide. Both stacks count, since transformers reads all experts alike."""
    if not layer.is_stack:
        return layer.shape[1]
    shapes = (getattr(layer.module, name).shape for name in stack_names(layer.module))
    return math.gcd(*(weight_shape(layer.module, shape)[-1] for shape in shapes))


def _error(weight: Tensor, matrix: quant.QuantizedMatrix) -> float:
    """Works on one expert at a time, since a whole stack in float32 may not fit."""
    pairs = [(each, matrix[index]) for index, each in enumerate(weight)] if weight.ndim == 3 else [(weight, matrix)]
    lost = torch.stack([rounded.to_dense("fp32").sub_(exact).norm() for exact, rounded in pairs]).norm()
    return float(lost / torch.stack([exact.float().norm() for exact, _ in pairs]).norm())
