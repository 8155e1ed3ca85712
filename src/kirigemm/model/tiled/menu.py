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
from kirigemm.problem import Kind, Problem


class Menu:
    """The configs for one kind of product on one card."""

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
        prices = self._prices(problem)
        return (self._choice(prices, index) for index in self._model.by_time(prices.latency_us))

    def best_of_many(self, shapes: Shapes) -> Selections:
        indices, latencies_us = self._model.best_of_many(shapes)
        return Selections(self._configs[indices], latencies_us)

    def explained(self, problem: Problem) -> Explanation:
        prices = self._prices(problem)
        index = self._model.by_time(prices.latency_us)[0]
        choice, *runners_up = itertools.islice(self.ranked(problem), 1 + RUNNERS_UP)
        kernel = self._model.kernels[index]
        tiles_m, tiles_n = -(-(problem.m or 1) // kernel.block_m), -(-(problem.n or 1) // kernel.block_n)
        in_turn = {"prologue": prices.prologue_us, "main loop": prices.loop_us, "epilogue": prices.epilogue_us}
        if kernel.split_k > 1:
            in_turn["reduction"] = prices.reduce_us
        return Explanation(
            problem=problem,
            gpu=self._model.gpu.title,
            choice=choice,
            tiles=(problem.batch or 1) * tiles_m * tiles_n,
            waves=int(prices.waves[index]),
            side_by_side_us=self._side_by_side_us(prices, index),
            in_turn_us={name: times_us.item(index) for name, times_us in in_turn.items()},
            runners_up=tuple(runners_up),
            rejected=dict(collections.Counter(filter(None, self._model.rejections)).most_common()),
        )

    def _prices(self, problem: Problem) -> Prices:
        return self._model.prices(problem.m, problem.n, problem.k, problem.batch)

    def _choice(self, prices: Prices, index: int) -> Choice:
        terms_us = self._side_by_side_us(prices, index)
        terms_us["launch"] = prices.latency_us.item(index) - prices.loop_us.item(index)
        bound = max(terms_us, key=terms_us.__getitem__)
        return Choice(self._configs[index], prices.latency_us.item(index), bound, self._model.gpu.evidence)

    def _side_by_side_us(self, prices: Prices, index: int) -> dict[str, float]:
        terms = {
            "vector units" if self._model.kernels[index].multiplier == "thread" else "tensor cores": prices.multiply_us,
            "shared memory": prices.smem_us,
            "loads": prices.load_us,
            "latency": prices.wait_us,
            "L2": prices.l2_us,
            **({"LLC": prices.llc_us} if self._model.gpu.llc_bytes else {}),
            "DRAM": prices.dram_us,
        }
        return {name: times_us.item(index) for name, times_us in terms.items()}
