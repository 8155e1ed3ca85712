"""This is what a linear layer with a quantised weight computes."""

from typing import Any

import torch
from torch import Tensor

from kirigemm import operators, settings
from kirigemm.hardware import Gpu
from kirigemm.hardware.present import present_gpu
from kirigemm.kernels import hopper
from kirigemm.ops import linear
from kirigemm.problem import Problem
from kirigemm.quant import quantize_activations
from kirigemm.torch._compressed import CompressedLayer
from kirigemm.torch._frozen import FrozenModule, FrozenWeight
from kirigemm.torch._products import by_rows, dense_product, on_nested

# With no more rows for each matrix than one instruction takes, a product waits for its weight, so FP8 gains nothing.
FP8_ROWS = 64
_FP8_BY_FP8 = Problem(1, 1, 1, "e4m3", w_dtype="e4m3", scale_block=128, scale_rows=128).kind


class QuantizedLayer(FrozenModule, CompressedLayer):
    """This is a compressed layer whose weight is quantised. Gradients reach the input and the bias."""

    _outcome = "quantized"
    _format_attributes = ("weight_bytes", "dtype", "_forms")

    @property
    def matrix(self) -> Any:
        """Gives the weight as a `QuantizedMatrix`, for `kirigemm.linear`. It shares the layer's bytes."""
        return self._held().matrix

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return on_nested(self.forward, input)
        dtype = operators.autocast_type(input) or input.dtype
        weight, bias = self._operand("weight", dtype), self.bias
        if dtype is torch.float32:
            return dense_product(input, weight, bias)
        if self._forms["weight"].takes_fp8 and fp8_pays(input, input.numel() // self.in_features, bias):
            codes, scales = quantize_activations(input.to(dtype))
            return linear(codes, weight, scale_a=scales, bias=bias, out_dtype=dtype)  # type: ignore[no-any-return]
        return linear(by_rows(input), weight, bias=bias)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {self._forms['weight'].encoding.code.name} in {self.dtype}"

    def _held(self) -> FrozenWeight:
        return self._frozen("weight")

    def _freeze(self, name: str, weight: FrozenWeight) -> None:
        super()._freeze(name, weight)
        self.out_features, self.in_features = weight.shape


def fp8_pays(x: Tensor, rows: int, bias: Tensor | None = None) -> bool:
    """Says whether to round an input to FP8, given that the checkpoint allows it."""
    records = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    return rows > FP8_ROWS and not records and _multiplies_fp8(x.device)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _multiplies_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and has_fp8_kernels(present_gpu(device.index))


def has_fp8_kernels(card: Gpu) -> bool:
    """Under `batch_invariant` it says no, since the count of rows must not change a row's result."""
    return not settings.current().batch_invariant and not hopper.refusal(_FP8_BY_FP8, card)
