"""From the candidates' prices to choices."""

import collections
import itertools
from collections.abc import Iterator

from kirigemm.hardware import Gpu
from kirigemm.kernels.hopper.candidates import candidates
from kirigemm.model.choice import RUNNERS_UP, Choice, Explanation
from kirigemm.model.hopper.latency import Model, Prices, model_for
from kirigemm.problem import Limits, Problem


def best(problem: Problem, gpu: Gpu, limits: Limits) -> Choice:
    model, prices, sizes = _price(problem, gpu)
    index = int(prices.latency_us.argmin())
    if model.candidates[index].rejection(*sizes, gpu):
        index = next(_ranked(model, prices, sizes))
    return _choice(model, prices, sizes, index)


def ranked(problem: Problem, gpu: Gpu, limits: Limits) -> Iterator[Choice]:
    model, prices, sizes = _price(problem, gpu)
    return (_choice(model, prices, sizes, index) for index in _ranked(model, prices, sizes))


def explained(problem: Problem, gpu: Gpu, limits: Limits) -> Explanation:
    model, prices, sizes = _price(problem, gpu)
    indices = list(itertools.islice(_ranked(model, prices, sizes), 1 + RUNNERS_UP))
    choice, *runners_up = (_choice(model, prices, sizes, index) for index in indices)
    side_by_side_us, in_turn_us = model.terms_us(prices, indices[0])
    reasons = (candidate.rejection(*sizes, gpu) for candidate in candidates(problem.sparse))
    return Explanation(
        problem=problem,
        gpu=gpu.title,
        choice=choice,
        tiles=-(-sizes[0] // choice.config.tile_m) * -(-sizes[1] // choice.config.tile_n),
        waves=int(prices.waves[indices[0]]),
        side_by_side_us=side_by_side_us,
        in_turn_us=in_turn_us,
        runners_up=tuple(runners_up),
        rejected=dict(collections.Counter(filter(None, reasons)).most_common()),
    )


def _price(problem: Problem, gpu: Gpu) -> tuple[Model, Prices, tuple[int, int, int]]:
    sizes = m, n, k = problem.m or 1, problem.n or 1, problem.k or 1  # an empty product is priced as the least one
    model = model_for(gpu, m, n, k, problem.sparse)
    return model, model.prices(m, n, k), sizes


def _ranked(model: Model, prices: Prices, sizes: tuple[int, int, int]) -> Iterator[int]:
    for index in prices.latency_us.argsort(kind="stable").tolist():
        if not model.candidates[index].rejection(*sizes, model.gpu):
            yield index


def _choice(model: Model, prices: Prices, sizes: tuple[int, int, int], index: int) -> Choice:
    config = model.candidates[index].config(sizes[0], sizes[1], model.gpu)
    return Choice(config, prices.latency_us.item(index), model.bound(prices, index), model.gpu.evidence)
