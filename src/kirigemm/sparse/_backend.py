"""Chooses where the work runs. Both back ends have the same four functions, and give the same bytes."""

from typing import Any, Protocol

from kirigemm.errors import UnsupportedError
from kirigemm.sparse import _host
from kirigemm.sparse._libraries import device_of


class Backend(Protocol):
    """A place in a matrix is `row * k + column`. No matrix is empty, and every output is contiguous."""

    def prune(self, weights: Any, scores: Any | None, method: str, out: Any) -> int | None:
        """Fills `out`, or returns the place of the first NaN."""

    def first_crowded_group(self, weights: Any) -> int | None:
        """The place of the first group with more than two non-zeros."""

    def compress(self, weights: Any, data: Any) -> int | None:
        """Fills `data`, or returns the place of the first group with more than two non-zeros."""

    def expand(self, data: Any, out: Any) -> None:
        """Fills `out` with the matrix that `data` holds."""


def backend_for(array: Any) -> Backend:
    device = device_of(array)
    if device == "cpu":
        return _host
    raise UnsupportedError(f"The array is on {device!r}: kirigemm.sparse works on the CPU.")
