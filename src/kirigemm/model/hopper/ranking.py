"""From the candidates' prices to choices."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator

from kirigemm.hardware import Gpu
from kirigemm.kernels.hopper.candidates import Shape, candidates
from kirigemm.model.choice import RUNNERS_UP, Choice, Explanation
from kirigemm.model.hopper.latency import model_for
from kirigemm.problem import Limits, Problem


class _Priced:
    """Every candidate on one problem. An empty product is priced as the least one."""

    def __init__(self, problem: Problem, gpu: Gpu, limits: Limits) -> None:
        self.gpu, self.limits = _part_of(gpu, limits.sm_budget) if limits.sm_budget else gpu, limits
        self.shape = Shape(problem.m or 1, problem.n or 1, problem.k or 1, problem.batch or 1)
        self.model = model_for(self.gpu, problem.kind, self.shape)
        self.prices = self.model.prices(self.shape)

    def is_accepted(self, index: int) -> bool:
        return not self.model.candidates[index].rejection(self.shape, self.gpu, self.limits)

    def in_order(self) -> Iterator[int]:
        return filter(self.is_accepted, self.prices.latency_us.argsort(kind="stable").tolist())

    def choice(self, index: int) -> Choice:
        config = self.model.candidates[index].config(self.shape, self.gpu)
        return Choice(
            config, self.prices.latency_us.item(index), self.model.bound(self.prices, index), self.gpu.evidence
        )


def best(problem: Problem, gpu: Gpu, limits: Limits) -> Choice:
    priced = _Priced(problem, gpu, limits)
    index = int(priced.prices.latency_us.argmin())
    return priced.choice(index if priced.is_accepted(index) else next(priced.in_order()))


def ranked(problem: Problem, gpu: Gpu, limits: Limits) -> Iterator[Choice]:
    priced = _Priced(problem, gpu, limits)
    return map(priced.choice, priced.in_order())


def explained(problem: Problem, gpu: Gpu, limits: Limits) -> Explanation:
    priced = _Priced(problem, gpu, limits)
    indices = list(itertools.islice(priced.in_order(), 1 + RUNNERS_UP))
    choice, *runners_up = map(priced.choice, indices)
    side_by_side_us, in_turn_us = priced.model.terms_us(priced.prices, indices[0])
    reasons = (each.rejection(priced.shape, priced.gpu, priced.limits) for each in candidates(priced.model.kind))
    m, n, _, batch = priced.shape
    return Explanation(
        problem=problem,
        gpu=gpu.title,
        choice=choice,
        tiles=batch * -(-m // choice.config.tile_m) * -(-n // choice.config.tile_n),
        waves=int(priced.prices.waves[indices[0]]),
        side_by_side_us=side_by_side_us,
        in_turn_us=in_turn_us,
        runners_up=tuple(runners_up),
        rejected=dict(collections.Counter(filter(None, reasons)).most_common()),
    )


@functools.lru_cache(maxsize=32)
def _part_of(gpu: Gpu, sm_count: int) -> Gpu:
    capacity = tuple(min(count, sm_count // size) for size, count in enumerate(gpu.cluster_capacity, 1))
    return dataclasses.replace(gpu, sm_count=sm_count, cluster_capacity=capacity)
