"""This module holds what every layer with a compressed weight does, and what a 2:4 layer adds to that."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from kirigemm import operators
from kirigemm.errors import InputError, InputTypeError, UnsupportedError
from kirigemm.ops import linear
from kirigemm.sparse import SparseMatrix
from kirigemm.torch import _format
from kirigemm.torch._adapters import ListedForPeft
from kirigemm.torch._format import STORED_TYPES, SparseWeight
from kirigemm.torch._products import by_rows, dense_product, float32_product, on_nested
from kirigemm.torch._stand_ins import FROZEN, CompressedWeight, SavedWeight, StandIn

SPARSE_MARK = "kirigemm_sparse"  # in a state dict's metadata, which torch.save keeps and other loaders ignore


class CompressedLayer(ListedForPeft):
    """This is a linear layer whose frozen weight lies in a compact format, and looks like a dense one from outside.

    A concrete class also derives from the layer that it replaces, nn.Linear or Conv1D, which is how PEFT knows it.
    Its bytes are non-persistent buffers, since the state dict holds `weight` in their place.
    """

    bias: nn.Parameter | None
    in_features: int
    out_features: int
    _outcome: ClassVar[str]  # the report's word for the format
    _format_attributes: ClassVar[tuple[str, ...]]  # the buffers and fields that a dense layer does without
    _transposed: bool = False  # whether `weight` is [input, output]

    def _held(self) -> CompressedWeight:
        """Makes the weight afresh from the buffers, since torch swaps those in many ways that nothing announces."""
        raise NotImplementedError

    @property
    def weight(self) -> Tensor:
        """Gives a read-only tensor that is expanded whenever its values are used."""
        if torch.compiler.is_compiling():
            return self.to_dense().t() if self._transposed else self.to_dense()
        weight = StandIn.of_weight(self._held(), self._transposed)
        weight.layer = self
        return weight

    @weight.setter
    def weight(self, value: object) -> None:
        if not isinstance(value, StandIn) or value.layer is not self:  # PEFT's `unload` gives a layer its own weight
            raise UnsupportedError(FROZEN)

    def to_dense(self) -> Tensor:
        """Returns a copy of the weight, as [out_features, in_features]."""
        return self._held().to_dense()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":  # as when a model ties its head again
            raise UnsupportedError(FROZEN)
        super().register_parameter(name, param)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = SavedWeight.of_weight(self._held(), self._transposed)
        super()._save_to_state_dict(destination, prefix, keep_vars)


class SparseLayer(CompressedLayer):
    """This is a compressed layer whose weight is 2:4. Gradients reach the input and the bias."""

    compressed: Tensor
    residual: Tensor | None
    dtype: torch.dtype
    _stored: str  # the type of `matrix`
    _outcome = "sparse"
    _format_attributes = ("compressed", "residual", "dtype", "_stored")

    @property
    def matrix(self) -> SparseMatrix:
        """Gives the weight in 16 bits, for `kirigemm.linear`. It shares the layer's bytes."""
        return SparseMatrix._unchecked(self.compressed, (self.out_features, self.in_features), self._stored)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            return on_nested(self.forward, input)
        stored = STORED_TYPES[self._stored]
        asked = operators.autocast_type(input) if input.dtype is not stored else stored
        if asked is None and input.dtype is not self.dtype:
            raise InputTypeError(f"The input is {input.dtype}, but the layer is {self.dtype}.")
        if asked is stored or self.dtype is stored:
            y: Tensor = linear(by_rows(input), self.matrix, bias=self.bias)
            return y
        x = by_rows(input).float()  # the CPU expands a sparse operand in any case, so there one product is enough
        y = dense_product(x, self.to_dense(), None) if x.is_cpu else float32_product(x, self._held())
        return (y if self.bias is None else y + self.bias).to(asked or self.dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, 2:4 in {self.dtype}"

    def _held(self) -> SparseWeight:
        return SparseWeight(self.matrix, self.residual, self.dtype)

    def _hold(self, weight: SparseWeight) -> None:
        self.register_buffer("compressed", weight.matrix.data, persistent=False)
        self.register_buffer("residual", weight.residual, persistent=False)
        self.out_features, self.in_features = weight.shape
        self._stored, self.dtype = weight.matrix.dtype, weight.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch's casts pass bytes by, so this finds out what `fn` does to a float."""
        dtype = fn(torch.empty(0, dtype=self.dtype, device=self.compressed.device)).dtype
        if dtype not in _format.TYPES:
            raise UnsupportedError(f"A SparseLinear runs in bfloat16, float16 or float32, not {dtype}.")
        self._hold(self._held().cast(dtype))
        super()._apply(sparing_bytes(fn), recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        getattr(destination, "_metadata", {}).setdefault(prefix[:-1], {})[SPARSE_MARK] = True

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool, missing: list[str], *rest: Any
    ) -> None:
        shape = self.out_features, self.in_features
        found = _format.read(state, prefix, shape)
        if found is None and prefix + "weight" in state:
            found = pack_saved(state[prefix + "weight"], prefix, shape, self._transposed)
        for key in ("weight", *_format.KEYS):
            state.pop(prefix + key, None)  # torch passes a copy
        if found is None:
            missing.append(prefix + "weight")
        elif metadata.get("assign_to_params_buffers"):
            self._hold(found)
        else:
            self._overwrite(found.cast(self.dtype))
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

    def _overwrite(self, weight: SparseWeight) -> None:
        """Writes into the bytes that the layer has, whose addresses a CUDA graph may hold."""
        self.compressed.copy_(weight.matrix.data)
        if self.residual is None:
            self.residual = weight.copy_to(self.compressed.device).residual
        elif weight.residual is None:
            self.residual.copy_(_format.pack(torch.zeros(weight.shape, dtype=torch.bfloat16)).matrix.data)
        else:
            self.residual.copy_(weight.residual)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_format_version": _format.VERSION}  # type: ignore[no-untyped-call,no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        _format.check_version(state.pop("_format_version", None), "A pickled SparseLinear")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "residual" not in self._buffers:  # it is from the first release
            self._hold(SparseWeight(self.matrix, None, STORED_TYPES[self._stored]).cast(self.dtype))


def sparing_bytes(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Keeps a function from casting bytes to floats, as `Module.type` would."""

    def spared(tensor: Tensor) -> Tensor:
        changed = fn(tensor)
        return tensor.to(changed.device) if tensor.dtype is torch.uint8 and changed.is_floating_point() else changed

    return spared


def pack_saved(saved: object, prefix: str, shape: tuple[int, ...], transposed: bool) -> SparseWeight:
    """Compresses a state dict's `weight` for a sparse layer of that shape."""
    name, expected = repr(prefix + "weight"), shape[::-1] if transposed else shape
    if not isinstance(saved, Tensor) or saved.shape != expected:
        raise InputError(f"The saved {name} must be a tensor of shape {expected}, as the model's is.")
    weight = saved.detach().clone() if isinstance(saved, StandIn) else saved.detach()
    weight = weight.t() if transposed else weight
    if reason := _format.obstacle(weight):
        raise InputError(f"A sparse layer cannot take {name}: {reason}. Call kirigemm.torch.decompress(model) first.")
    return _format.pack(weight)
