"""Recent calls of `matmul`, checked and laid out for the launch, so that one which is repeated costs little more."""

from collections.abc import Callable
from typing import Any, NamedTuple

_MAX_CALLS = 4096


class Call(NamedTuple):
    """Each cell is a view of the caller's memory, whose `value` is read anew at every call."""

    alpha_cell: Any
    alpha: float  # the value that the addresses were laid out for
    beta_cell: Any
    beta: float
    stream_cell: Any
    run: Callable[..., object]
    addresses: tuple[int, ...]


calls: dict[tuple[int, ...], Call] = {}  # by the arguments

# For whoever destroys an object, or changes what a plan follows.
forget = calls.clear


def remember(arguments: tuple[int, ...], call: Call) -> None:
    if len(calls) >= _MAX_CALLS:
        forget()
    calls[arguments] = call
