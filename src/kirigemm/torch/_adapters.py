"""Lets PEFT adapt a frozen weight that `target_parameters` names, which is how it reaches stacked experts.

PEFT looks for such weights among a module's parameters, and passes over any that it does not find. It then wraps the
module, and at each call has torch's `parametrize` add the adapter to the weight, which must be a real tensor by then.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from kirigemm.errors import UnsupportedError
from kirigemm.torch._stand_ins import FROZEN


class ListedForPeft(nn.Module):
    """This module lists its frozen weights to PEFT alone, since other callers move or replace what is listed."""

    def named_parameters(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Iterator[Any]:
        own = super().named_parameters(prefix, recurse, remove_duplicate)
        return own if recurse or not _is_peft_asking() else iter([*self._stand_ins().items(), *own])

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        own = super().parameters(recurse)
        return iter([*self._stand_ins().values(), *own]) if _is_peft_asking() else own

    def _stand_ins(self) -> dict[str, Any]:
        _watch_wrappers()
        return {name: getattr(self, name) for name in getattr(self, "_forms", ["weight"])}


def _is_peft_asking() -> bool:
    """Says whether PEFT called the caller. Its `clone_module` would register what is listed with another module."""
    if torch.compiler.is_compiling():
        return False
    caller = sys._getframe(2)
    return caller.f_globals.get("__name__", "").startswith("peft.") and "clone_module" not in caller.f_code.co_qualname


@functools.cache
def _watch_wrappers() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_wrapping)


def _on_wrapping(wrapper: nn.Module, name: str, child: Any) -> None:
    trains_whole = name == "original_module" and type(wrapper).__name__ == "ModulesToSaveWrapper"
    if trains_whole and any(isinstance(part, ListedForPeft) for part in child.modules()):
        raise UnsupportedError(f"modules_to_save names a module with a compressed weight. {FROZEN}")
    if name != "base_layer" or "parameter_name" not in vars(wrapper):
        return
    base = getattr(child, "get_base_layer", lambda: child)()
    if not isinstance(base, ListedForPeft) or _lend in wrapper._forward_pre_hooks.values():
        return
    if wrapper.parameter_name == "weight":
        raise UnsupportedError("Name a compressed linear layer in target_modules, not its weight in target_parameters.")
    wrapper.register_forward_pre_hook(_lend)
    wrapper.register_forward_hook(_take_back, always_call=True)


def _lend(wrapper: Any, arguments: object) -> None:
    """Makes the stack dense for one call."""
    experts, name = wrapper.get_base_layer(), wrapper.parameter_name
    if name in getattr(experts, "_forms", ()) and not wrapper.disable_adapters:
        experts._buffers[name] = getattr(experts, name).expanded()
        experts._forms = dict(experts._forms)
        wrapper._lent_form = experts._forms.pop(name)


def _take_back(wrapper: Any, arguments: object, result: object) -> None:
    if (form := vars(wrapper).pop("_lent_form", None)) is not None:
        experts, name = wrapper.get_base_layer(), wrapper.parameter_name
        experts._forms = experts._forms | {name: form}
        experts._buffers.pop(name, None)
