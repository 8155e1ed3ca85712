"""The CPU back end, for NumPy arrays and torch tensors alike."""

from typing import Any

from kirigemm.sparse import _host_format, _host_prune
from kirigemm.sparse._libraries import as_numpy


def prune(weights: Any, scores: Any | None, method: str, out: Any) -> int | None:
    return _host_prune.prune(as_numpy(weights), None if scores is None else as_numpy(scores), method, as_numpy(out))


def first_crowded_group(weights: Any) -> int | None:
    return _host_format.first_crowded_group(as_numpy(weights))


def compress(weights: Any, data: Any) -> int | None:
    return _host_format.compress(as_numpy(weights), as_numpy(data))


def expand(data: Any, out: Any) -> None:
    _host_format.expand(as_numpy(data), as_numpy(out))
