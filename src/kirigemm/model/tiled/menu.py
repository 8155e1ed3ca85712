"""From the prices of a family's tiled kernels to choices."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kirigemm.errors import UnsupportedError
from kirigemm.hardware import Gpu
from kirigemm.kernels.tiled import Tiled
from kirigemm.model.choice import RUNNERS_UP, Choice, Explanation, Selections, Shapes
from kirigemm.model.tiled.latency import Prices
from kirigemm.model.tiled.ranking import Model
from kirigemm.model.tiled.rates import Array
from kirigemm.problem import Kind, Problem


class Menu:
    """The configs for one kind of product on one card: one for each of a model's kernels."""

    def __init__(self, model: Model, configs: Sequence[object]) -> None:
        self._model, self._configs = model, np.fromiter(configs, object, len(configs))
        if all(model.rejections):
            reasons = "".join(f" For some, {reason}." for reason in dict.fromkeys(model.rejections))
            raise UnsupportedError(f"No config can launch on {model.gpu.title} in {model.kind.x}.{reasons}")

    @classmethod
    def of(cls, gpu: Gpu, kind: Kind, candidates: Mapping[Any, Tiled]) -> "Menu":
        return cls(Model(gpu, kind, list(candidates.values())), list(candidates))

    def best(self, problem: Problem) -> Choice:
        return next(self.ranked(problem))

    def ranked(self, problem: Problem) -> Iterator[Choice]:
        prices = self._model.prices(*problem._key[:4])
        terms_us = self._side_by_side_us(prices) | {"launch": prices.latency_us - prices.loop_us}
        names, longest = list(terms_us), np.argmax(list(terms_us.values()), axis=0)
        for place in prices.latency_us.argsort(kind="stable").tolist():
            config, bound = self._configs[self._model.legal[place]], names[longest[place]]
            yield Choice(config, prices.latency_us.item(place), bound, self._model.gpu.evidence)

    def best_of_many(self, shapes: Shapes) -> Selections:
        indices, latencies_us = self._model.best_of_many(shapes)
        return Selections(self._configs[indices], latencies_us)

    def explained(self, problem: Problem) -> Explanation:
        prices = self._model.prices(*problem._key[:4])
        place = int(prices.latency_us.argmin())
        choice, *runners_up = itertools.islice(self.ranked(problem), 1 + RUNNERS_UP)
        kernel = self._model.kernels[self._model.legal[place]]
        tiles_m, tiles_n = -(-(problem.m or 1) // kernel.block_m), -(-(problem.n or 1) // kernel.block_n)
        in_turn_us = {"prologue": prices.prologue_us, "main loop": prices.loop_us, "epilogue": prices.epilogue_us}
        if kernel.split_k > 1:
            in_turn_us["reduction"] = prices.reduce_us
        return Explanation(
            problem=problem,
            gpu=self._model.gpu.title,
            choice=choice,
            tiles=(problem.batch or 1) * tiles_m * tiles_n,
            waves=int(prices.waves[place]),
            side_by_side_us={name: us.item(place) for name, us in self._side_by_side_us(prices).items()},
            in_turn_us={name: us.item(place) for name, us in in_turn_us.items()},
            runners_up=tuple(runners_up),
            rejected=dict(collections.Counter(filter(None, self._model.rejections)).most_common()),
        )

    def _side_by_side_us(self, prices: Prices) -> dict[str, Array]:
        is_plain = self._model.kernels[0].multiplier == "thread"
        return {
            "vector units" if is_plain else "tensor cores": prices.multiply_us,
            "shared memory": prices.smem_us,
            "loads": prices.load_us,
            "latency": prices.wait_us,
            "L2": prices.l2_us,
            **({"LLC": prices.llc_us} if self._model.gpu.llc_bytes else {}),
            "DRAM": prices.dram_us,
            "power": prices.power_us,
        }
