"""Finds the weights that a model multiplies by, and says which of them can or should not be converted."""

import gc
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from kirigemm.checkpoint.names import LayerKind, kind_of, stack_of
from kirigemm.errors import InputError, InputTypeError
from kirigemm.torch._compressed import CompressedLayer
from kirigemm.torch._experts import Experts, is_experts, stack_names
from kirigemm.torch._format import TYPES
from kirigemm.torch._layers import is_conv1d
from kirigemm.torch._report import LayerReport

_ROLES = (LayerKind.ADAPTER, LayerKind.HEAD, LayerKind.EMBEDDING, LayerKind.ROUTER)
_ATTENTION = "nn.MultiheadAttention multiplies by it without calling a layer"
# These modules of transformers write to one layer's weight as they run, so it cannot be frozen.
_REWRITTEN = {"RwkvSelfAttention": "output", "RwkvFeedForward": "value", "Gemma3nTextAltUp": "prediction_coefs"}


@dataclass(frozen=True, eq=False)
class Layer:
    """Describes a linear layer, an embedding, or a weight that some other module holds."""

    name: str
    module: nn.Module
    shape: tuple[int, ...]  # [output, input] for a linear layer
    obstacle: str | None  # why it cannot be converted
    role: str | None = None  # what its name says it is, if such layers suffer most from losing weights or bits
    tied: bool = False  # another module has the same weight
    adapter: bool = False  # PEFT trains it, so it must never be pruned or frozen
    attribute: str | None = None  # the weight's name in `module`, if that is no linear layer or embedding
    rewritten: bool = False  # the model changes the weight in place as it runs

    @property
    def multiplies(self) -> bool:
        return not isinstance(self.module, nn.Embedding | nn.EmbeddingBag)

    @property
    def key(self) -> str:
        """Gives the name of its weight in the state dict."""
        return f"{self.name}.weight".removeprefix(".") if self.attribute in (None, "weight") else self.name

    @property
    def is_stack(self) -> bool:
        """Says whether it is one of the two weights of stacked experts that transformers describes."""
        return is_experts(self.module) and self.attribute in stack_names(self.module)

    @property
    def is_compressed(self) -> bool:
        return isinstance(self.module, CompressedLayer) or self.attribute in getattr(self.module, "_forms", ())

    def why_kept_whole(self) -> str | None:
        """Says why a layer without an obstacle cannot be pruned, rounded or compressed, if it cannot."""
        if self.adapter or self.is_compressed:
            return "adapter" if self.adapter else "already compressed"
        if self.rewritten:
            return "the model writes to its weight as it runs"
        if self.is_stack and "base_layer" in self.name.split("."):
            return "an adapter adds to its dense weight"
        if getattr(self.module, self.attribute or "weight").is_meta:
            return "its weight is on the meta device"
        return "it has no weights" if 0 in self.shape else None

    def report(self, outcome: str, reason: str | None = None, **figures: Any) -> LayerReport:
        weights = math.prod(self.shape) * self.multiplies
        return LayerReport(self.name, self.shape, outcome, reason, **figures, weights=weights)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")


def survey(model: nn.Module) -> list[Layer]:
    """Lists each linear layer, embedding and other weight once, in the model's order."""
    check_model(model)
    modules = dict(model.named_modules())
    shapes = {name: shape for name, module in modules.items() if (shape := _shape(module))}
    holders = Counter(_identity(p) for module in modules.values() for p in module.parameters(recurse=False))
    adapters = {part for module in modules.values() for part in _adapter_parts(module)}
    uncalled = {module.out_proj for module in modules.values() if isinstance(module, nn.MultiheadAttention)}
    rewritten = {part for module in modules.values() for part in _rewritten_parts(module)}
    within_layers = {part for name in shapes for part in modules[name].modules()}
    # Whatever its name, a last layer that follows the repeated blocks is a head.
    last = next((name for name in reversed(shapes) if modules[name] not in adapters), "")
    head = last if any(stack_of(name + ".") is not None for name in modules) and stack_of(last + ".") is None else None

    def describe(name: str, module: nn.Module) -> Iterator[Layer]:
        if name in shapes:
            kind = LayerKind.HEAD if name == head else kind_of(name + ".weight")
            weight = module._parameters.get("weight")
            tied = weight is not None and (holders[_identity(weight)] > 1 or (not name and _is_shared(weight)))
            obstacle = _ATTENTION if module in uncalled else _obstacle(module)
            role = kind.value if kind in _ROLES else None
            yield Layer(
                name, module, shapes[name], obstacle, role, tied, module in adapters, rewritten=module in rewritten
            )
        elif module not in within_layers:
            stacks = _stacks(module)
            for attribute, shape in {**stacks, **_other_weights(module, stacks)}.items():
                whole = ".".join(filter(None, (name, attribute))).removesuffix(".weight")
                obstacle = _experts_obstacle(module) if attribute in stacks else _other_kind(module, name, shape)
                weight = module._parameters.get(attribute)
                tied = weight is not None and holders[_identity(weight)] > 1
                yield Layer(whole, module, shape, obstacle, None, tied, module in adapters, attribute)

    return [layer for name, module in modules.items() for layer in describe(name, module)]


def matching(patterns: str | Iterable[str], layers: Collection[Layer], option: str) -> list[Layer]:
    """Returns the layers that shell-style patterns name, with or without the suffix that PEFT gives them."""
    matched: set[Layer] = set()
    for pattern in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
        if not isinstance(pattern, str):
            raise InputTypeError(f"{option} takes patterns of layer names, not {type(pattern).__name__}.")
        named = {layer for layer in layers if any(fnmatchcase(name, pattern) for name in _names(layer))}
        if not named:
            raise InputError(
                f"{pattern!r} in {option} matches no linear layer. A pattern covers the whole name, as '*.mlp.*' does."
            )
        matched |= named
    return [layer for layer in layers if layer in matched]


def _names(layer: Layer) -> tuple[str, ...]:
    """Returns a layer's names. A stack also goes by that of its module."""
    plain = layer.name.replace(".base_layer", "")
    return layer.name, plain, *[plain.rpartition(".")[0]] * layer.is_stack


def _adapter_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the modules that PEFT has added to this one."""
    for name in (*getattr(type(module), "adapter_layer_names", ()), "modules_to_save", "prompt_encoder"):
        if (child := module._modules.get(name)) is not None:
            yield from child.modules()


def _rewritten_parts(module: nn.Module) -> Iterable[nn.Module]:
    child = module._modules.get(_REWRITTEN.get(type(module).__name__, ""))
    return () if child is None else child.modules()


def _stacks(module: nn.Module) -> Mapping[str, tuple[int, ...]]:
    """Returns the shapes of the two weights of stacked experts, if it is such a module."""
    weights = {name: getattr(module, name, None) for name in stack_names(module)} if is_experts(module) else {}
    shapes = {name: tuple(each.shape) for name, each in weights.items() if isinstance(each, Tensor) and each.ndim == 3}
    return shapes if len(shapes) == 2 else {}


def _other_weights(module: nn.Module, stacks: Collection[str]) -> Mapping[str, tuple[int, ...]]:
    """Returns the shapes of a module's own tensors that may be factors of a product. Quantised ones may be buffers."""
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return {
        name: tuple(tensor.shape)
        for name, tensor in tensors
        if not nn.parameter.is_lazy(tensor) and not isinstance(module, nn.LayerNorm | nn.RMSNorm) and "bias" not in name
        if not name.startswith(tuple(stacks))  # nor their scales
        if ("weight" in name and tensor.ndim > 1)
        or (isinstance(tensor, nn.Parameter) and sum(side > 1 for side in tensor.shape) > 1)
    }


def _other_kind(module: nn.Module, name: str, shape: tuple[int, ...]) -> str:
    if isinstance(module, nn.MultiheadAttention):
        return _ATTENTION
    if isinstance(module, nn.modules.conv._ConvNd):
        return "convolution"
    if len(shape) > 2 and "expert" in (name + type(module).__name__).lower():
        return "stacked experts"
    return f"a weight that {type(module).__name__} uses without a linear layer"


def _shape(module: nn.Module) -> tuple[int, int] | None:
    if isinstance(module, nn.Linear | CompressedLayer):
        return module.out_features, module.in_features
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return module.num_embeddings, module.embedding_dim
    return (module.nf, module.nx) if is_conv1d(module) else None  # type: ignore[return-value]


def _identity(parameter: Tensor) -> int:
    """Returns a number that is equal for tied weights, even if they are two parameters over one storage."""
    plain = type(parameter) is nn.Parameter and parameter.layout is torch.strided
    return (parameter.data_ptr() if plain else 0) or id(parameter)


def _is_shared(weight: Tensor) -> bool:
    """Says whether a module outside the model holds the weight too, as when a tied head is passed by itself."""
    return sum(isinstance(table, dict) and table.get("weight") is weight for table in gc.get_referrers(weight)) > 1


def _obstacle(module: nn.Module) -> str | None:
    kind = type(module)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return "embedding: a look-up, not a product"
    if kind is not nn.Linear and not kind.__module__.startswith(("transformers.pytorch_utils", "kirigemm.torch.")):
        return f"{kind.__name__} is a subclass, which may compute something else"
    if "forward" in vars(module):
        return "its forward has been replaced"
    if isinstance(module, CompressedLayer):
        return None
    return _weight_obstacle(module._parameters.get("weight"))


def _experts_obstacle(module: Any) -> str | None:
    kind = type(module)
    # The interface's decorator wraps the forward of the class that it is given, and a subclass may have another.
    if not isinstance(module, Experts) and hasattr(module, "has_gate") and not hasattr(kind.forward, "__wrapped__"):
        return f"{kind.__name__} is a subclass, which may compute something else"
    if "forward" in vars(module):
        return "its forward has been replaced"
    dense = [name for name in stack_names(module) if name not in getattr(module, "_forms", ())]
    return next(filter(None, (_weight_obstacle(module._parameters.get(name)) for name in dense)), None)


def _weight_obstacle(weight: Tensor | None) -> str | None:
    if type(weight) is not nn.Parameter or weight.layout is not torch.strided:
        return "its weight is not a plain parameter"
    if weight.dtype not in TYPES:
        return f"its weight is {weight.dtype}"
    if weight.device.type not in ("cpu", "cuda", "meta"):
        return f"its weight is on {weight.device}"
    return None
