"""`accelerate` and `decompress` change how a model's layers run but not the values of their weights."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from kirigemm import sparse
from kirigemm.problem import _flag
from kirigemm.torch import _format, _fp8
from kirigemm.torch._compressed import CompressedLayer
from kirigemm.torch._experts import FrozenExperts, expand_experts, make_experts
from kirigemm.torch._finishing import finish
from kirigemm.torch._frozen import FrozenWeight
from kirigemm.torch._layers import expand, make_dense, make_frozen, make_sparse, weight_of
from kirigemm.torch._report import LayerReport, Report
from kirigemm.torch._survey import Layer, check_model, matching, survey


def accelerate(
    model: nn.Module, *, compress: bool = False, exclude: str | Iterable[str] = (), precompile: bool = True
) -> Report:
    """Runs the model's linear layers and stacked experts on kirigemm's kernels. It changes the model in place.

    With `compress`, a layer whose weight is 2:4 already becomes a `SparseLinear`, and its dense weight is dropped.
    `exclude` holds shell-style patterns for the names of layers to leave alone. With `precompile`, a model on a GPU
    gets all its kernels now.
    """
    compress, precompile = _flag("compress", compress), _flag("precompile", precompile)
    layers = survey(model)
    excluded = {layer.module for layer in matching(exclude, [each for each in layers if each.multiplies], "exclude")}
    try:
        refused = _fp8.adopt(model, {layer.module for layer in layers} - excluded)
        reports = [
            layer.report("left", refused.get(layer.module) or layer.obstacle or "excluded")
            if layer.obstacle or layer.module in excluded
            else _convert(layer, compress)
            for layer in survey(model)
            if layer.multiplies
        ]
    except BaseException:
        finish(model, False)
        raise
    finish(model, precompile)
    return Report(tuple(reports))


@torch.inference_mode(False)
def decompress(model: nn.Module) -> None:
    """Gives each compressed layer a dense parameter with the same values, which can be written to or unfrozen."""
    check_model(model)
    for module in model.modules():
        if isinstance(module, CompressedLayer):
            expand(module)
        elif isinstance(module, FrozenExperts):
            expand_experts(module)
    if writing := sys.modules.get("kirigemm.torch._writing"):  # if it was never imported, there is no writer
        writing.remove_writer(model)
    finish(model, False)


@torch.inference_mode(False)  # a buffer made in inference mode could not be saved for a backward pass
def _convert(layer: Layer, compress: bool) -> LayerReport:
    module: Any = layer.module
    if layer.is_compressed:
        is_sparse = isinstance(module._frozen(layer.attribute).matrix, sparse.SparseMatrix) if layer.is_stack else None
        return layer.report(module._outcome if is_sparse is None else "sparse" if is_sparse else "quantized")
    weight = weight_of(module, layer.attribute)
    reason = _why_not_compressed(layer, weight) if compress else None
    if not compress or reason:
        (make_experts if layer.is_stack else make_dense)(module)
        return layer.report("dense", reason)
    if layer.is_stack:
        make_frozen(module, layer.attribute, FrozenWeight(sparse.compress(weight), weight.dtype))
    else:
        make_sparse(module, _format.pack(weight))
    return layer.report("sparse")


def _why_not_compressed(layer: Layer, weight: Tensor) -> str | None:
    if reason := layer.why_kept_whole() or _format.obstacle(weight):
        return reason
    if layer.is_stack and weight.dtype is torch.float32:
        return "2:4 experts run only in 16 bits"
    if not weight.any():
        return "its weight is all zeros"  # so it is yet to be trained, which compressing would prevent
    return "tied weight" if layer.tied else None
