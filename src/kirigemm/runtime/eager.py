"""Keeps torch.compile out of code that it cannot trace, such as views of bits, or should not, such as the model."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """Makes a function run as it is written, at a break in the graph if its caller is being compiled."""
    hidden: Callable[..., Any] | None = None  # made at the first need, since torch may not be loaded yet

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        nonlocal hidden
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **keywords)
        if hidden is None:
            hidden = sys.modules["torch"]._compile._disable_dynamo(function)
        return hidden(*arguments, **keywords)

    return cast(Function, call)
