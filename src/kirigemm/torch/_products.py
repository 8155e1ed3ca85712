"""These are the products that converted layers compute."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kirigemm.errors import UnsupportedError
from kirigemm.ops import linear, matmul
from kirigemm.sparse import SparseMatrix
from kirigemm.torch._format import SparseWeight

_BF16_BITS = -(1 << 16)  # the half of a float32 that a bfloat16 holds


def by_rows(x: Tensor) -> Tensor:
    """Copies an input that lies transposed or in slices, since only kernels for contiguous ones are compiled ahead."""
    return x.contiguous() if x.layout is torch.strided else x


def dense_product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
    """Computes `F.linear`. What kirigemm does not run, the layer still must, as it did before it was converted."""
    if x.is_nested:
        return on_nested(lambda rows: dense_product(rows, weight, bias, transposed), x)
    tf32 = x.dtype is torch.float32 and allows_tf32() and x.is_cuda
    try:
        y: Tensor = (matmul if transposed else linear)(by_rows(x), weight, bias=bias, tf32=tf32)
    except UnsupportedError as error:
        if not torch.compiler.is_compiling():
            warnings.warn(f"A layer is running on torch's own product. {error}", stacklevel=1)
        return nn.functional.linear(x, weight.t() if transposed else weight, bias)
    return y


# The compiler cannot trace the setting, but recompiles when it changes.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def on_nested(layer: Callable[[Tensor], Tensor], x: Any) -> Tensor:
    """Runs a layer once on all the rows of a nested tensor, such as nn.TransformerEncoder makes of a padded batch."""
    if x.layout is torch.jagged:
        return torch.nested.nested_tensor_from_jagged(layer(x.values()), x.offsets(), x.lengths(), x._ragged_idx)
    sequences = x.unbind()
    return torch.nested.as_nested_tensor(list(layer(torch.cat(sequences)).split_with_sizes([*map(len, sequences)])))


def float32_product(x: Tensor, weight: SparseWeight) -> Tensor:
    """Multiplies by a 2:4 weight to float32's accuracy, though no instruction does 2:4 in 32 bits.

    The input, like the weight, is the sum of three bfloat16 terms. Three of the nine products are negligible.
    """
    y: Tensor = _apply(x, weight.matrix.data, weight.residual, *weight.shape)
    return y


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _apply(*arguments: Any) -> Any:
    """Dynamo cannot trace a product within a backward pass, but the compiler's next stage can."""
    return _Float32Product.apply(*arguments)  # type: ignore[no-untyped-call]


class _Float32Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, data: Tensor, residual: Tensor | None, n: int, k: int) -> Tensor:
        context.weight = weight = SparseWeight(SparseMatrix._unchecked(data, (n, k), "bf16"), residual, x.dtype)
        high = _truncated(x)
        rest = x - high
        middle = _truncated(rest)
        terms = torch.stack([high, middle, rest - middle]).bfloat16()
        products = [
            linear(terms[: len(terms) - order], matrix, out_dtype=torch.float32).sum(0)
            for order, matrix in enumerate(weight.terms())
        ]
        y: Tensor = sum(products[1:], products[0])
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return dense_product(gradient, context.weight.to_dense(), None, transposed=True), None, None, None, None


def _truncated(x: Tensor) -> Tensor:
    """Truncates by masking bits, since Inductor would drop a cast to bfloat16 and back."""
    return (x.view(torch.int32) & _BF16_BITS).view(torch.float32)
