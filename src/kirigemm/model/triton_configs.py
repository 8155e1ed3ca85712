"""The model of a caller's own Triton configs."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from kirigemm.hardware import Gpu
from kirigemm.kernels.triton import Alignment, foreign
from kirigemm.model.tiled import Model
from kirigemm.problem import Kind


class ConfigList:
    """What `foreign.settings` gives for each config, read once."""

    def __init__(self, settings: Sequence[Mapping[str, Any]], names: foreign.Names) -> None:
        self._settings, self._read = settings, tuple(foreign.read(each, names) for each in settings)

    def model(self, kind: Kind, gpu: Gpu, alignment: Alignment) -> tuple[Model, list[int]]:
        """The model of the configs that compile, and the place in the list of each of its kernels."""
        model, groups = _model(self._read, kind, gpu, alignment)
        places = []
        for alike in groups:
            # These differ only in what the model does not read, and the order in which they came must not decide.
            places += alike if len(alike) == 1 else sorted(alike, key=self._spelt_out)
        return model, places

    def _spelt_out(self, place: int) -> list[str]:
        return sorted(map(repr, self._settings[place].items()))


@functools.lru_cache(maxsize=512)
def _model(
    configs: tuple[foreign.Foreign, ...], kind: Kind, gpu: Gpu, alignment: Alignment
) -> tuple[Model, list[list[int]]]:
    described = (foreign.described(config, kind, gpu, alignment) for config in configs)
    kernels = sorted((kernel, place) for place, kernel in enumerate(described) if kernel)
    groups = [[place for _, place in alike] for _, alike in itertools.groupby(kernels, lambda each: each[0])]
    return Model(gpu, kind, [kernel for kernel, _ in kernels]), groups
