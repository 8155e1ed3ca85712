"""The modules that linear layers become.

A layer changes its class in place, so that its hooks, and every reference to it, stay as they were.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kirigemm import operators, sparse
from kirigemm.dtypes import as_dtype
from kirigemm.errors import InputError, InputTypeError, UnsupportedError
from kirigemm.ops import linear, matmul
from kirigemm.torch import _format
from kirigemm.torch._format import STORED_TYPES

_READ_ONLY = "A SparseLinear's weight is compressed, and cannot be changed in place."


class Linear(nn.Linear):
    """`torch.nn.Linear`, on kirigemm's dense kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return dense_product(input, self.weight, self.bias)


def dense_product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
    """`F.linear`. What kirigemm does not run, the layer still must, as it did before it was converted."""
    tf32 = x.dtype is torch.float32 and _allows_tf32() and x.is_cuda
    try:
        y: Tensor = (matmul if transposed else linear)(x, weight, bias=bias, tf32=tf32)
    except UnsupportedError as error:
        if not torch.compiler.is_compiling():
            warnings.warn(f"A layer is running on torch's own product. {error}", stacklevel=1)
        return nn.functional.linear(x, weight.t() if transposed else weight, bias)
    return y


# The compiler cannot trace the setting, but recompiles when it changes.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


class SparseLinear(nn.Module):
    """A linear layer with a compressed 2:4 weight, which is frozen. Gradients reach the input and the bias.

    `dtype` is that of its inputs and results. The weight and the products' operands have 16 bits even in float32.
    """

    compressed: Tensor
    bias: nn.Parameter | None
    in_features: int
    out_features: int
    dtype: torch.dtype
    _stored: str  # the weight's type, as SparseMatrix names it

    def __init__(self, weight: sparse.SparseMatrix, bias: Tensor | None = None) -> None:
        super().__init__()
        if not isinstance(weight, sparse.SparseMatrix) or not isinstance(weight.data, Tensor):
            raise InputTypeError("weight must be what kirigemm.sparse.compress makes of a torch tensor.")
        if weight.transposed or weight.dtype not in STORED_TYPES:
            raise UnsupportedError(f"weight must be bf16 or fp16, and sparse along its last dimension, not {weight}.")
        if bias is not None and bias.shape != weight.shape[:1]:
            raise InputError(f"bias has shape {tuple(bias.shape)}, but weight has {weight.shape[0]} rows.")
        if bias is not None and bias.dtype not in _format.TYPES:
            raise InputTypeError(f"bias must be bfloat16, float16 or float32, not {bias.dtype}.")
        self.register_parameter("bias", bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias))
        self._hold(weight, STORED_TYPES[weight.dtype] if bias is None else bias.dtype)

    @property
    def matrix(self) -> sparse.SparseMatrix:
        """The weight, for `kirigemm.linear`. It shares the layer's bytes."""
        # Made afresh, since torch swaps a module's buffers in many ways that nothing announces.
        return sparse.SparseMatrix._unchecked(self.compressed, (self.out_features, self.in_features), self._stored)

    @property
    def weight(self) -> Tensor:
        """For models that read their layers' weights: a read-only tensor that is expanded whenever it is used."""
        if torch.compiler.is_compiling():
            return self.to_dense()
        return _LazyWeight(self.matrix, self.dtype)

    def to_dense(self) -> Tensor:
        """A copy of the weight with its zeros, as [out_features, in_features]."""
        return operators.to_dense(self.matrix).to(self.dtype)

    def forward(self, input: Tensor) -> Tensor:
        stored = STORED_TYPES[self._stored]
        if input.dtype is stored or operators.autocast_type(input) is not None:
            y: Tensor = linear(input, self.matrix, bias=self.bias)
        elif input.dtype is self.dtype:
            y = linear(input.to(stored), self.matrix, bias=self.bias, out_dtype=self.dtype)
        else:
            raise InputTypeError(f"The input is {input.dtype}, but the layer is {self.dtype}.")
        return y

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":  # as when a model ties its head again
            raise UnsupportedError("A SparseLinear's weight is compressed, and cannot be replaced.")
        super().register_parameter(name, param)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, 2:4 in {self._stored}"

    def _hold(self, matrix: sparse.SparseMatrix, dtype: torch.dtype) -> None:
        self.register_buffer("compressed", matrix.data)
        (self.out_features, self.in_features), self._stored, self.dtype = matrix.shape, matrix.dtype, dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch's casts pass bytes by, so this finds out what `fn` does to a float."""
        dtype = fn(torch.empty(0, dtype=self.dtype, device=self.compressed.device)).dtype
        if dtype not in _format.TYPES:
            raise UnsupportedError(f"A SparseLinear runs in bfloat16, float16 or float32, not {dtype}.")
        if dtype in STORED_TYPES.values() and dtype is not STORED_TYPES[self._stored]:
            if not self.compressed.is_meta:
                self.compressed = sparse.compress(self.matrix.to_dense().to(dtype)).data
            self._stored = as_dtype(dtype).name
        self.dtype = dtype

        def sparing_bytes(tensor: Tensor) -> Tensor:  # `Module.type` casts integers too
            changed = fn(tensor)
            return tensor.to(changed.device) if tensor is self.compressed and changed.is_floating_point() else changed

        super()._apply(sparing_bytes, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + _format.HEADER] = _format.header(self.matrix, self.dtype)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        found = _format.read(state, prefix, (self.out_features, self.in_features))
        state.pop(prefix + _format.HEADER, None)  # torch passes a copy
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        if found is not None:
            self._stored = found.matrix.dtype
            self.dtype = found.dtype if metadata.get("assign_to_params_buffers") else self.dtype

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_format_version": _format.VERSION}  # type: ignore[no-untyped-call,no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        _format.check_version(state.pop("_format_version", None), "A pickled SparseLinear")
        super().__setstate__(state)  # type: ignore[no-untyped-call]


class _LazyWeight(Tensor):
    """Many models ask a weight only for its type or device, at every call."""

    matrix: sparse.SparseMatrix

    def __new__(cls, matrix: sparse.SparseMatrix, dtype: torch.dtype) -> Self:
        weight = Tensor._make_wrapper_subclass(cls, matrix.shape, dtype=dtype, device=matrix.data.device)
        weight.matrix = matrix
        return weight

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is Tensor.__setitem__ and isinstance(arguments[0], cls):
            raise UnsupportedError(_READ_ONLY)
        if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__):  # these read memory without dispatching
            arguments = (arguments[0].clone(), *arguments[1:])
        # Having this at all keeps nn.TransformerEncoderLayer off its fused path, which would go round the layer.
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **(keywords or {}))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default:  # as for `weight.data`, through which many would write
            return cls(arguments[0].matrix, arguments[0].dtype)
        if function._schema.is_mutable and isinstance(arguments[0], cls):
            raise UnsupportedError(_READ_ONLY)
        arguments, keywords = tree_map_only(
            cls, lambda weight: operators.to_dense(weight.matrix).to(weight.dtype), (arguments, keywords or {})
        )
        return function(*arguments, **keywords)


def is_conv1d(layer: nn.Module) -> bool:
    """Whether it is transformers' linear layer that stores [input, output]. If there is one, its module is loaded."""
    return isinstance(layer, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


def weight_of(layer: nn.Module) -> Tensor:
    """As [output, input], whatever the layer's class."""
    weight: Any = layer.weight
    return weight.detach().T if is_conv1d(layer) else weight.detach()  # type: ignore[no-any-return]


def set_weight(layer: Any, weight: Tensor) -> None:
    """Gives a dense layer a new parameter, so that whatever shared the old one keeps its values."""
    stored = (weight.T if is_conv1d(layer) else weight).to(layer.weight.dtype).contiguous()
    layer.weight = nn.Parameter(stored, layer.weight.requires_grad)
    sizes = ("nf", "nx") if is_conv1d(layer) else ("out_features", "in_features")
    vars(layer).update(zip(sizes, weight.shape, strict=True))


def make_dense(layer: nn.Module) -> None:
    if is_conv1d(layer):
        from kirigemm.torch._conv1d import Conv1D

        layer.__class__ = Conv1D
    else:
        layer.__class__ = Linear


def make_sparse(layer: Any, matrix: sparse.SparseMatrix, dtype: torch.dtype) -> None:
    layer._parameters.pop("weight", None)
    layer.__class__ = SparseLinear
    layer._hold(matrix, dtype)
