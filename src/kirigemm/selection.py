"""`select`, `rank` and `explain`: the model's answers, for a named GPU or the one present."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator

from kirigemm import hardware
from kirigemm.errors import InputError, InputTypeError, UnavailableError, UnsupportedError
from kirigemm.hardware import Gpu
from kirigemm.kernels.hopper.candidates import candidates
from kirigemm.kernels.hopper.config import MAX_SPLIT_K
from kirigemm.model.choice import Choice, Explanation
from kirigemm.model.latency import Model, Prices, model_for
from kirigemm.problem import Problem

_MAX_REMEMBERED = 8192
_RUNNERS_UP = 4

_remembered: dict[tuple[object, object], Choice] = {}


def select(problem: Problem, gpu: str | Gpu | None = None) -> Choice:
    """The config that the model expects to be fastest. With no `gpu`, for the current device."""
    if gpu is None:
        gpu = _resolve(None)
    try:
        choice = _remembered.get((problem._key, gpu))
    except (AttributeError, TypeError):
        choice = None  # the checks below say what is wrong
    if choice is None:
        model, prices, sizes = _price(problem, gpu)
        best = int(prices.latency_us.argmin())
        if model.candidates[best].rejection(*sizes, model.gpu):
            best = next(_ranked(model, prices, sizes))
        choice = _choice(model, prices, sizes, best)
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        _remembered[problem._key, gpu] = choice
    return choice


def rank(problem: Problem, gpu: str | Gpu | None = None, top: int | None = 5) -> list[Choice]:
    """The best `top` choices, best first. `top=None` gives every one that is not rejected."""
    if top is not None:
        if isinstance(top, bool) or not hasattr(top, "__index__"):
            raise InputTypeError(f"top must be an integer or None, not {top!r}.")
        if top < 1:
            raise InputError(f"top must be at least 1, not {top}.")
    model, prices, sizes = _price(problem, gpu)
    count = None if top is None else min(int(top), len(model.candidates))
    return [_choice(model, prices, sizes, index) for index in itertools.islice(_ranked(model, prices, sizes), count)]


def explain(problem: Problem, gpu: str | Gpu | None = None) -> Explanation:
    """The choice with its time terms, the runners-up, and why other candidates were rejected."""
    model, prices, sizes = _price(problem, gpu)
    indices = list(itertools.islice(_ranked(model, prices, sizes), 1 + _RUNNERS_UP))
    choice, *runners_up = (_choice(model, prices, sizes, index) for index in indices)
    side_by_side_us, in_turn_us = model.terms_us(prices, indices[0])
    reasons = (candidate.rejection(*sizes, model.gpu) for candidate in candidates(problem.sparse))
    dense = dataclasses.replace(problem, sparse=False)
    return Explanation(
        problem=problem,
        gpu=model.gpu.title,
        choice=choice,
        tiles=-(-sizes[0] // choice.config.tile_m) * -(-sizes[1] // choice.config.tile_n),
        waves=int(prices.waves[indices[0]]),
        side_by_side_us=side_by_side_us,
        in_turn_us=in_turn_us,
        runners_up=tuple(runners_up),
        rejected=dict(collections.Counter(filter(None, reasons)).most_common()),
        gain_over_dense=select(dense, model.gpu).latency_us / choice.latency_us if problem.sparse else None,
    )


@functools.cache
def present_gpu(ordinal: int) -> Gpu:
    """The nearest profile to a card in this machine, with the card's own SM count, L2 size and cluster capacities."""
    from kirigemm import runtime

    info = runtime.device_info(ordinal)
    if info.compute_capability != (9, 0):
        raise UnsupportedError(f"GPU {ordinal} is a {info.name} ({info.arch}), but the kernels need Hopper (sm_90).")
    nearest = hardware.profile("h200" if "H200" in info.name else "h100-sxm")
    # A GH200, an H200 NVL or a slice of a card has another memory, power limit or size than the card that was timed.
    is_that_card = nearest.title.startswith(f"{info.name} ") and info.sm_count == nearest.sm_count
    return dataclasses.replace(
        nearest,
        title=info.name,
        evidence=nearest.evidence if is_that_card else "datasheet",
        sm_count=info.sm_count,
        l2_bytes=info.l2_bytes,
        cluster_capacity=tuple(runtime.cluster_capacity(ordinal, size + 1) for size in range(MAX_SPLIT_K)),
    )


def _resolve(gpu: str | Gpu | None) -> Gpu:
    if gpu is not None:
        return gpu if isinstance(gpu, Gpu) else hardware.profile(gpu)
    from kirigemm import runtime  # only here, so that selecting for a named GPU loads no native code

    try:
        return present_gpu(runtime.current_device())
    except UnavailableError as error:
        names = " or ".join(hardware.profile_names())
        raise UnavailableError(f"{error} To select without a GPU, name one: {names}.") from None


def _price(problem: Problem, gpu: str | Gpu | None) -> tuple[Model, Prices, tuple[int, int, int]]:
    if not isinstance(problem, Problem):
        raise InputTypeError(f"The problem must be a kirigemm.Problem, not {type(problem).__name__}.")
    sizes = m, n, k = problem.m or 1, problem.n or 1, problem.k or 1  # an empty product is priced as the least one
    model = model_for(_resolve(gpu), m, n, k, problem.sparse)
    return model, model.prices(m, n, k), sizes


def _ranked(model: Model, prices: Prices, sizes: tuple[int, int, int]) -> Iterator[int]:
    for index in prices.latency_us.argsort(kind="stable").tolist():
        if not model.candidates[index].rejection(*sizes, model.gpu):
            yield index


def _choice(model: Model, prices: Prices, sizes: tuple[int, int, int], index: int) -> Choice:
    config = model.candidates[index].config(sizes[0], sizes[1], model.gpu)
    return Choice(config, prices.latency_us.item(index), model.bound(prices, index), model.gpu.evidence)
