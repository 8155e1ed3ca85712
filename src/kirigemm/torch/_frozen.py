"""This module says how a quantised weight or a 2:4 stack is held by a module, and stored in a compact file."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from kirigemm import operators, quant, sparse
from kirigemm.dtypes import as_dtype
from kirigemm.errors import FormatError, InputError, UnsupportedError
from kirigemm.quant import QuantizedMatrix
from kirigemm.sparse import SparseMatrix
from kirigemm.sparse._host_format import validate
from kirigemm.torch import _configs
from kirigemm.torch._compressed import sparing_bytes
from kirigemm.torch._format import STORED_TYPES, TYPES, check_version
from kirigemm.torch._stand_ins import SavedWeight

Matrix = QuantizedMatrix | SparseMatrix
_VERSION = 1
_HEADER = "layout"


@dataclass(frozen=True, eq=False)
class FrozenWeight:
    """Holds a matrix [output, input] or a stack of them, and the type in which it is read."""

    matrix: Any  # a `Matrix`
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.matrix.shape)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.matrix.data.device
        return device

    def to_dense(self) -> Tensor:
        return operators.to_dense(self.matrix, self.dtype).to(self.dtype)

    def copy_to(self, device: Any) -> "FrozenWeight":
        return FrozenWeight(_Form.of(self.matrix).around(self.matrix.data.to(device, copy=True)), self.dtype)

    def tensors(self) -> dict[str, Tensor]:
        """Returns the entries that take the weight's place in a compact file."""
        header: dict[str, Any] = {"version": _VERSION, "dtype": TYPES.index(self.dtype)}
        if isinstance(self.matrix, SparseMatrix):
            header["sparse"], tensors = self.matrix.dtype, {"stack": self.matrix.data}
        else:
            pieces = [piece.to_checkpoint() for piece in self.matrix.split()]
            header["configs"] = [piece.quantization_config for piece in pieces]
            tensors = {f"{i}.{key}": part.cpu() for i, each in enumerate(pieces) for key, part in each.tensors.items()}
        return tensors | {_HEADER: torch.frombuffer(bytearray(json.dumps(header).encode()), dtype=torch.uint8)}


def prefix_of(name: str) -> str:
    """Returns what a compact file's keys for the weight of that name start with."""
    return name.removesuffix("weight") if name.endswith("weight") else name + "."


def take(state: dict[str, Any], name: str, shape: tuple[int, ...]) -> FrozenWeight | None:
    """Removes a weight's compact entries from the state and returns them, checked; None if the state has none."""
    prefix = prefix_of(name)
    if prefix + _HEADER not in state:
        return None
    state.pop(name, None)
    try:
        header = json.loads(state.pop(prefix + _HEADER).numpy().tobytes())
        check_version(header["version"], "It")
        if "sparse" in header:
            matrix: Any = SparseMatrix(state.pop(prefix + "stack").contiguous(), shape, header["sparse"])
            for data in matrix.to("cpu", library="numpy").data:
                validate(data, shape[-2], shape[-1], as_dtype(matrix.dtype))
        else:
            pieces = []
            for index, config in enumerate(header["configs"]):
                keys = [key for key in state if key.startswith(f"{prefix}{index}.")]
                pieces.append(quant.from_checkpoint({key.rpartition(".")[2]: state.pop(key) for key in keys}, config))
            matrix = quant.concatenate(pieces) if len(pieces) > 1 else pieces[0]
        weight = FrozenWeight(matrix, TYPES[header["dtype"]])
    except (ValueError, LookupError, TypeError) as error:
        raise FormatError(f"The saved {name!r} cannot be read. {error}") from error
    if weight.shape != shape:
        raise InputError(f"{name!r} was saved with shape {weight.shape}, but has shape {shape} in the model.")
    return weight


class _Form(NamedTuple):
    """This is all of a matrix but its bytes."""

    shape: tuple[int, ...]
    encoding: Any  # for a sparse matrix, the name of its type
    origins: tuple[Any, ...] = ()
    takes_fp8: bool = False  # its checkpoint says that inputs are rounded to FP8

    @classmethod
    def of(cls, matrix: Matrix) -> "_Form":
        if isinstance(matrix, SparseMatrix):
            return cls(matrix.shape, matrix.dtype)
        return cls(matrix.shape, matrix.encoding, matrix.origins, _configs.rounds_inputs(matrix))

    def around(self, data: Tensor) -> Matrix:
        if isinstance(self.encoding, str):
            return SparseMatrix._unchecked(data, self.shape, self.encoding)
        return QuantizedMatrix._unchecked(data, self.shape, self.encoding, False, "bf16", self.origins)


class FrozenModule(nn.Module):
    """This is a module with frozen weights.

    Each is a buffer of bytes, and its state dict holds a dense stand-in for each.
    """

    dtype: torch.dtype
    _forms: dict[str, _Form]
    _transposed: bool  # whether the model's own weights were [input, output]

    def _frozen(self, name: str) -> FrozenWeight:
        return FrozenWeight(self._forms[name].around(getattr(self, name + "_bytes")), self.dtype)

    def _freeze(self, name: str, weight: FrozenWeight) -> None:
        self._parameters.pop(name, None)
        self.register_buffer(name + "_bytes", weight.matrix.data, persistent=False)
        self._forms = vars(self).get("_forms", {}) | {name: _Form.of(weight.matrix)}
        self.dtype = weight.dtype

    def _operand(self, name: str, dtype: torch.dtype) -> Any:
        """Returns what multiplies an input of that type: the matrix if a kernel takes both, or else its values."""
        form = self._forms[name]
        matrix = form.around(self._buffers[name + "_bytes"])  # type: ignore[arg-type]  # quicker than getattr
        fits = STORED_TYPES[form.encoding] is dtype if isinstance(form.encoding, str) else dtype is not torch.float32
        return matrix if fits else FrozenWeight(matrix, dtype).to_dense()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch's casts pass bytes by, so this finds out what `fn` does to a float."""
        weights = {name: self._frozen(name) for name in self._forms}
        dtype = fn(torch.empty(0, dtype=self.dtype, device=next(iter(weights.values())).device)).dtype
        if dtype not in TYPES:
            raise UnsupportedError(f"A compressed layer runs in bfloat16, float16 or float32, not {dtype}.")
        for name, weight in weights.items():
            if isinstance(weight.matrix, SparseMatrix) and dtype not in (self.dtype, torch.float32):
                self._freeze(name, FrozenWeight(sparse.compress(weight.to_dense().to(dtype)), dtype))
        self.dtype = dtype
        super()._apply(sparing_bytes(fn), recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name in self._forms:
            destination[prefix + name] = SavedWeight.of_weight(self._frozen(name), self._transposed)
        nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool, missing: list[str], *rest: Any
    ) -> None:
        for name in self._forms:
            held, saved = self._frozen(name), state.get(prefix + name)
            found = take(state, prefix + name, held.shape) or self.replacement(name, saved, prefix + name)
            state.pop(prefix + name, None)  # torch passes a copy
            if found is None:
                missing.append(prefix + name)
            elif _Form.of(found.matrix).encoding == self._forms[name].encoding and held.device.type != "meta":
                held.matrix.data.copy_(found.matrix.data)  # a CUDA graph may hold its address
                self._forms = self._forms | {name: _Form.of(found.matrix)}
            else:
                device = found.device if held.device.type == "meta" else held.device
                self._freeze(name, FrozenWeight(found.copy_to(device).matrix, self.dtype))
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

    def replacement(self, name: str, saved: object, key: str) -> FrozenWeight | None:
        """Returns what a state dict's entry makes of a weight. Nothing is rounded, so a dense one may be refused."""
        if saved is None:
            return None
        held = self._frozen(name)
        source = saved.source if isinstance(saved, SavedWeight) else None
        if isinstance(source, FrozenWeight) and source.shape == held.shape:
            return source
        if isinstance(saved, Tensor) and saved.ndim == len(held.shape):
            values = (saved.mT if self._transposed else saved).detach().to(held.device, copy=True)
            if torch.equal(values, held.to_dense().to(values.dtype)):
                return held
            fits = values.shape == held.shape and values.dtype in STORED_TYPES.values()
            if isinstance(held.matrix, SparseMatrix) and fits and sparse.check(values):
                return FrozenWeight(sparse.compress(values), self.dtype)
        raise InputError(
            f"A compressed layer cannot hold the saved {key!r} exactly. Call kirigemm.torch.decompress(model) first."
        )

    def __getstate__(self) -> dict[str, Any]:
        """Stores whole matrices, whose pickles have a version, since the layout of the bytes may change."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        own = {name + "_bytes" for name in self._forms}
        buffers = {name: buffer for name, buffer in self._buffers.items() if name not in own}
        return state | {"_buffers": buffers, "_forms": {name: self._frozen(name).matrix for name in self._forms}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_forms": {}})  # type: ignore[no-untyped-call]
        for name, matrix in state["_forms"].items():
            self._freeze(name, FrozenWeight(matrix, self.dtype))


def frozen_weights(model: nn.Module) -> Mapping[str, tuple[FrozenModule, str]]:
    """Returns each frozen weight's module and its name there, by its key in the state dict."""
    return {
        f"{path}.{name}".removeprefix("."): (module, name)
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, FrozenModule)
        for name in module._forms
    }
