"""Checks of arguments on their way to native code."""

import operator
from typing import Any

from kirigemm.errors import InputError, InputTypeError


def integer(what: str, value: Any, low: int = 0, high: int = 2**63 - 1) -> int:
    """`value` as an int from `low` to `high`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputTypeError(f"{what} must be an integer, not {type(value).__name__}.")
    number = operator.index(value)
    if not low <= number <= high:
        raise InputError(f"{what} must be from {low} to {high}, not {number}.")
    return number
