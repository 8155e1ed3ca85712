"""Runs the modules in which transformers stacks a layer's experts.

Such a module follows transformers' experts interface: its flags say how its weights lie, and it is called with the
tokens and their routing. It gets a subclass of its own class, so that each module is converted by itself.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from kirigemm import operators
from kirigemm.errors import UnsupportedError
from kirigemm.ops import experts, grouped_linear
from kirigemm.torch import _gates
from kirigemm.torch._adapters import ListedForPeft
from kirigemm.torch._frozen import FrozenModule, FrozenWeight
from kirigemm.torch._quantized import fp8_pays
from kirigemm.torch._stand_ins import FROZEN, StandIn

_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
_LLAMA4 = "transformers.models.llama4.modeling_llama4"


class _Adapted(nn.Module):
    """A class made by `_subclass` has no name that pickle could import, so it is stored as its two bases."""

    _bases: tuple[type, type]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new, self._bases, self.__getstate__()  # type: ignore[no-untyped-call]


class Experts(_Adapted):
    """Runs stacked experts on kirigemm's kernels."""

    has_gate: bool
    has_bias: bool
    _fusion: _gates.GateFunction | None
    _stock = True  # whether the model's own forward can still run it

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        records = torch.is_grad_enabled() and any(
            tensor.requires_grad for tensor in (hidden_states, *routing, *named.values(), *self.parameters())
        )
        if not (records and self._stock):
            try:
                return self._run(hidden_states, *routing_of(self, hidden_states, routing, named), records)
            except UnsupportedError as error:
                if not self._stock:
                    raise
                if not torch.compiler.is_compiling():
                    warnings.warn(f"Experts are running on transformers' own path. {error}", stacklevel=1)
        y: Tensor = super().forward(hidden_states, *routing, **named)
        return y

    def _stack(self, name: str, dtype: torch.dtype) -> Any:
        """Returns a weight as [experts, output, input]."""
        return getattr(self, name).mT if is_transposed(self) else getattr(self, name)

    def _rounds_inputs(self, x: Tensor, slots: int) -> bool:
        return False

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor, records: bool) -> Tensor:
        asked, (first, second) = operators.autocast_type(x), stack_names(self)
        up, down = self._stack(first, asked or x.dtype), self._stack(second, asked or x.dtype)
        dtype = asked or (x.dtype if isinstance(self, FrozenModule) else down.dtype)
        up_bias = down_bias = None
        if self.has_bias:
            up_bias, down_bias = getattr(self, first + "_bias"), getattr(self, second + "_bias")
        # An adapter's weight is computed at each call, and is not among the module's parameters.
        if torch.is_grad_enabled():
            records = records or any(isinstance(each, Tensor) and each.requires_grad for each in (up, down))
        if self._fusion is not None and not records:
            y: Tensor = experts(
                x if x.dtype is dtype else x.to(dtype),
                up,
                down,
                ids,
                weights,
                gate_up_bias=up_bias,
                down_bias=down_bias,
                activation=self._fusion.activation,
                gate=self._fusion.gate,
                quantize_activations=dtype is not torch.float32 and self._rounds_inputs(x, ids.numel()),
            )
            return y if x.dtype is dtype else y.to(x.dtype)

        count, (ordered, slots) = up.shape[0], ids.flatten().sort(stable=True)
        ends = torch.searchsorted(ordered, torch.arange(count, dtype=ids.dtype, device=ids.device), right=True)
        here, ordered = (ordered < count)[:, None], ordered.clamp(max=count - 1)

        def product(rows: Tensor, stack: Any, bias: Tensor | None) -> Tensor:
            if not records:
                return grouped_linear(rows.to(dtype), stack, ends, bias=bias)  # type: ignore[no-any-return]
            rows = _recorded(rows.to(dtype), stack, ends)
            return rows if bias is None else rows + bias[ordered].to(dtype)

        y = product(_gates.own_gate(self, product(x[slots // ids.shape[1]], up, up_bias)), down, down_bias)
        if getattr(self, "has_post_expert_norm", False):
            y = self._apply_post_expert_norm(y, ordered)  # type: ignore[operator]
        y = y.where(here, 0)[slots.argsort()].unflatten(0, ids.shape)  # type: ignore[no-untyped-call]
        return (y.float() * weights[..., None]).sum(1).to(x.dtype)


class FrozenExperts(Experts, FrozenModule, ListedForPeft):
    """Runs stacked experts of which one weight or both are quantised or 2:4.

    Gradients reach the inputs and the biases.
    """

    _stock = False

    @property
    def _transposed(self) -> bool:  # type: ignore[override]
        return is_transposed(self)

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_proj") and name in self._forms:
            weight = StandIn.of_weight(self._frozen(name), is_transposed(self))
            weight.layer = self
            return weight
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_forms", ()):
            raise UnsupportedError(FROZEN)
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if any(key.startswith((prefix + "lora_", prefix + "base_layer.")) for key in state):  # PEFT would pass over it
            raise UnsupportedError(
                f"The adapter changes {prefix[:-1]!r}, but PEFT has not adapted those experts. Name their weights in "
                "the adapter's target_parameters, or call kirigemm.torch.decompress(model) first."
            )
        super()._load_from_state_dict(state, prefix, *rest)

    def _stack(self, name: str, dtype: torch.dtype) -> Any:
        return self._operand(name, dtype) if name in self._forms else super()._stack(name, dtype)

    def _rounds_inputs(self, x: Tensor, slots: int) -> bool:
        down = self._forms.get("down_proj")
        return down is not None and down.takes_fp8 and fp8_pays(x, slots // down.shape[0]) and takes_fp8(self)


class _Llama4Block(_Adapted):
    """Llama 4's own block sends every token to every expert, as zeros to those that were not chosen."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        records = torch.is_grad_enabled() and any(each.requires_grad for each in (hidden_states, *self.parameters()))
        inner = getattr(self.experts, "get_base_layer", lambda: self.experts)()
        if inner._stock and (records or inner is not self.experts):
            return super().forward(hidden_states)  # type: ignore[no-any-return]
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        routed = (x[:, None] * weights[..., None]).flatten(0, 1)
        y = self.experts(routed, ids.view(-1, 1), torch.ones_like(weights).view(-1, 1))
        return self.shared_expert(x) + y.unflatten(0, ids.shape).sum(1), logits


class _Llama4Flags:
    """Llama 4's experts do not follow the interface, so this gives them its flags.

    They do without `is_transposed`, which would change the shapes of PEFT's adapters for them.
    """

    has_gate = True
    has_bias = False

    def _apply_gate(self: Any, product: Tensor) -> Any:
        gate, up = product.chunk(2, -1)
        return self.act_fn(gate) * up


def is_llama4(module: nn.Module, name: str = "Llama4TextExperts") -> bool:
    _, kind = getattr(module, "_bases", (None, type(module)))
    return (kind.__module__, kind.__name__) == (_LLAMA4, name)


def is_experts(module: nn.Module) -> bool:
    return is_llama4(module) or all(hasattr(module, flag) for flag in _FLAGS)


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def is_transposed(module: Any) -> bool:
    return bool(getattr(module, "is_transposed", True))


def takes_fp8(module: Any) -> bool:
    return all(name in module._forms and module._forms[name].takes_fp8 for name in stack_names(module))


def routing_of(module: Any, x: Tensor, routing: tuple[Tensor, ...], named: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the ids and the weights, which models name in many ways. With neither, each expert has a run of x."""
    given = (*routing, *named.values())
    if not given:
        ids = torch.arange(len(x), device=x.device)[:, None] // max(len(x) // module.num_experts, 1)
        return ids, torch.ones_like(ids, dtype=x.dtype)
    first, second = given
    return (second, first) if first.is_floating_point() else (first, second)


def make_experts(module: Any, frozen: dict[str, FrozenWeight] | None = None) -> None:
    """Converts the module, and replaces those of its weights that `frozen` names."""
    if not isinstance(module, Experts):
        first, _ = stack_names(module)
        shape = getattr(module, first).shape
        original: type = type(module)
        module.__class__ = _subclass(Experts, original)
        try:
            module._fusion = _gates.recognised(module, shape[2 if is_transposed(module) else 1])
        except BaseException:
            module.__class__ = original
            raise
    if frozen:
        module.__class__ = _subclass(FrozenExperts, module._bases[1])
        vars(module).setdefault("_forms", {})
        for name, weight in frozen.items():
            module._freeze(name, weight)


def expand_experts(module: Any) -> None:
    """Makes frozen experts dense. Their weights stay frozen."""
    weights = {name: nn.Parameter(getattr(module, name).clone(), requires_grad=False) for name in module._forms}
    for name in (*(name + "_bytes" for name in weights), "dtype", "_forms"):
        delattr(module, name)
    module.__class__ = _subclass(Experts, module._bases[1])
    module._parameters = weights | module._parameters


def route_llama4(model: nn.Module) -> None:
    """Makes each Llama 4 block with converted experts send a token only to the experts that it chose."""
    for module in model.modules():
        if is_llama4(module, "Llama4TextMoe") and isinstance(module.experts, Experts):
            module.__class__ = _subclass(_Llama4Block, getattr(module, "_bases", [type(module)])[-1])


@functools.cache
def _subclass(ours: type, theirs: type) -> type[Any]:
    """Makes a subclass that keeps their name, by which transformers and PEFT know some modules."""
    flags = (_Llama4Flags,) * (theirs.__name__ == "Llama4TextExperts")
    return type(theirs.__name__, (ours, *flags, theirs), {"_bases": (ours, theirs), "__module__": __name__})


def _new(ours: type, theirs: type) -> Any:
    return object.__new__(_subclass(ours, theirs))


def _recorded(x: Tensor, stack: Any, ends: Tensor) -> Tensor:
    """Computes a grouped product that autograd can follow."""
    if not isinstance(stack, Tensor):
        return _FrozenProduct.apply(x, stack, ends)  # type: ignore[no-untyped-call,no-any-return]
    *runs, rest = x.tensor_split(ends.tolist())
    products = [run @ weight.T for run, weight in zip(runs, stack, strict=True)]
    return torch.cat([*products, products[0].new_zeros(len(rest), stack.shape[1])])


class _FrozenProduct(torch.autograd.Function):
    """Expands the weight only for the backward pass, so that no more than one is dense at a time."""

    @staticmethod
    def forward(context: Any, x: Tensor, stack: Any, ends: Tensor) -> Any:
        context.stack, context.ends = stack, ends
        return grouped_linear(x, stack, ends)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        values = FrozenWeight(context.stack, gradient.dtype).to_dense()
        product = _recorded if torch.is_grad_enabled() else grouped_linear
        return product(gradient, values.mT, context.ends), None, None
