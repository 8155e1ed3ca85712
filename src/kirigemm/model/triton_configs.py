"""The model of a caller's own Triton configs."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from kirigemm.hardware import Gpu
from kirigemm.kernels.triton import Alignment, foreign
from kirigemm.model.tiled import Model
from kirigemm.problem import Kind


def model_of(
    settings: Sequence[Mapping[str, Any]], names: foreign.Names, kind: Kind, gpu: Gpu, alignment: Alignment
) -> tuple[Model, list[int]]:
    """The model of the configs that compile, and the place among `settings` of each of its kernels."""
    model, groups = _model(tuple(foreign.read(each, names) for each in settings), kind, gpu, alignment)
    places = []
    for alike in groups:
        # These differ only in what the model does not read, and the order in which they came must not decide.
        places += alike if len(alike) == 1 else sorted(alike, key=lambda at: sorted(map(repr, settings[at].items())))
    return model, places


@functools.lru_cache(maxsize=512)
def _model(
    configs: tuple[foreign.Foreign, ...], kind: Kind, gpu: Gpu, alignment: Alignment
) -> tuple[Model, list[list[int]]]:
    described = (foreign.described(config, kind, gpu, alignment) for config in configs)
    kernels = sorted((kernel, place) for place, kernel in enumerate(described) if kernel)
    groups = [[place for _, place in alike] for _, alike in itertools.groupby(kernels, lambda each: each[0])]
    return Model(gpu, kind, [kernel for kernel, _ in kernels]), groups
