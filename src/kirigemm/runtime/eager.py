"""Keeps torch.compile out of the array code, whose views of bits it cannot trace."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """Makes a function run as it is written, at a break in the graph if its caller is being compiled."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **keywords)
        return sys.modules["torch"]._compile._disable_dynamo(function)(*arguments, **keywords)

    return cast(Function, call)
