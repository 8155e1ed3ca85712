"""Finds a model's linear layers, and says which of them can or should not be converted."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from kirigemm.checkpoint.names import Kind, kind_of, stack_of
from kirigemm.errors import InputError, InputTypeError
from kirigemm.torch._format import TYPES
from kirigemm.torch._layers import Linear, SparseLinear, is_conv1d


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    module: nn.Module
    shape: tuple[int, int]  # [output, input]
    obstacle: str | None  # why it cannot be converted
    role: str | None  # as a head, embedding or router, it suffers most from pruning
    tied: bool  # another module has the same weight


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputTypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")


def survey(model: nn.Module) -> list[Layer]:
    """Each linear layer and embedding once, in the model's order."""
    check_model(model)
    modules = dict(model.named_modules())
    shapes = {name: shape for name, module in modules.items() if (shape := _shape(module))}
    holders = Counter(_identity(p) for module in modules.values() for p in module.parameters(recurse=False))
    # Whatever its name, a last layer that follows the repeated blocks is a head.
    last = next(reversed(shapes), "")
    head = last if any(stack_of(name + ".") is not None for name in modules) and stack_of(last + ".") is None else None

    def describe(name: str, module: nn.Module, shape: tuple[int, int]) -> Layer:
        kind = Kind.HEAD if name == head else kind_of(name + ".weight")
        role = kind.value if kind in (Kind.HEAD, Kind.EMBEDDING, Kind.ROUTER) else None
        weight = module._parameters.get("weight")
        return Layer(
            name, module, shape, _obstacle(module), role, weight is not None and holders[_identity(weight)] > 1
        )

    return [describe(name, modules[name], shape) for name, shape in shapes.items()]


def matching(patterns: str | Iterable[str], layers: Collection[Layer], option: str) -> list[Layer]:
    """The layers that the shell-style patterns name. One that names none is a mistake."""
    matched: set[Layer] = set()
    for pattern in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
        if not isinstance(pattern, str):
            raise InputTypeError(f"{option} takes patterns of layer names, not {type(pattern).__name__}.")
        named = {layer for layer in layers if fnmatchcase(layer.name, pattern)}
        if not named:
            raise InputError(
                f"{pattern!r} in {option} matches no linear layer. A pattern covers the whole name, as '*.mlp.*' does."
            )
        matched |= named
    return [layer for layer in layers if layer in matched]


def _shape(module: nn.Module) -> tuple[int, int] | None:
    if isinstance(module, nn.Linear | SparseLinear):
        return module.out_features, module.in_features
    if isinstance(module, nn.Embedding):
        return module.num_embeddings, module.embedding_dim
    return (module.nf, module.nx) if is_conv1d(module) else None  # type: ignore[return-value]


def _identity(parameter: Tensor) -> int:
    """Equal for tied weights, even if they are two parameters over one storage."""
    plain = type(parameter) is nn.Parameter and parameter.layout is torch.strided
    return (parameter.data_ptr() if plain else 0) or id(parameter)


def _obstacle(module: nn.Module) -> str | None:
    kind = type(module)
    if isinstance(module, nn.Embedding):
        return "embedding: a look-up, not a product"
    if kind not in (nn.Linear, Linear, SparseLinear) and not _is_plain_conv1d(module):
        return f"{kind.__name__} is a subclass, which may compute something else"
    if "forward" in vars(module):
        return "its forward has been replaced"
    if isinstance(module, SparseLinear):
        return None
    weight = module._parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.layout is not torch.strided:
        return "its weight is not a plain parameter"
    if weight.dtype not in TYPES:
        return f"its weight is {weight.dtype}"
    if weight.device.type not in ("cpu", "cuda", "meta"):
        return f"its weight is on {weight.device}"
    return None


def _is_plain_conv1d(module: nn.Module) -> bool:
    return is_conv1d(module) and type(module).__module__ in ("transformers.pytorch_utils", "kirigemm.torch._conv1d")
