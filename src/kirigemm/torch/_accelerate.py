"""`accelerate`: the same model, on kirigemm's kernels."""

from collections.abc import Iterable

import torch
from torch import nn

from kirigemm import sparse
from kirigemm.errors import InputError
from kirigemm.problem import _flag
from kirigemm.torch._layers import SparseLinear, make_dense, make_sparse, weight_of
from kirigemm.torch._pruning import stored_type
from kirigemm.torch._report import LayerReport, Report
from kirigemm.torch._survey import Layer, matching, survey


def accelerate(model: nn.Module, *, compress: bool = False, exclude: str | Iterable[str] = ()) -> Report:
    """Runs the model's linear layers on the dense kernels. It changes the model in place, but not its state dict.

    With `compress`, a layer whose weight is 2:4 already becomes a `SparseLinear`, and its dense weight is dropped.
    `exclude` holds shell-style patterns for the names of layers to leave alone.
    """
    compress = _flag("compress", compress)
    layers = [layer for layer in survey(model) if not isinstance(layer.module, nn.Embedding)]
    excluded = matching(exclude, layers, "exclude")
    return Report(tuple(_convert(layer, compress, layer in excluded) for layer in layers))


@torch.inference_mode(False)  # a buffer made in inference mode could not be saved for a backward pass
def _convert(layer: Layer, compress: bool, excluded: bool) -> LayerReport:
    if excluded or layer.obstacle:
        return LayerReport(layer.name, layer.shape, "left", layer.obstacle or "excluded")
    if isinstance(layer.module, SparseLinear):
        return LayerReport(layer.name, layer.shape, "sparse")
    reason = _compress(layer) if compress else None
    if compress and reason is None:
        return LayerReport(layer.name, layer.shape, "sparse")
    make_dense(layer.module)
    return LayerReport(layer.name, layer.shape, "dense", reason)


def _compress(layer: Layer) -> str | None:
    """Returns why not, if it does not."""
    weight = weight_of(layer.module)
    if weight.is_meta:
        return "its weight is on the meta device"
    if not weight.any():
        return "its weight is all zeros"  # as an adapter's is before it is trained, which compressing would prevent
    try:
        matrix = sparse.compress(weight.to(stored_type(weight)))
    except InputError:
        return "its weight is not 2:4"
    if layer.tied:
        return "tied weight"
    make_sparse(layer.module, matrix, weight.dtype)
    return None
