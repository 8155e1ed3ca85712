"""`select`, `rank` and `explain`: the model's answers, for a named GPU or the one present."""

import dataclasses
import functools
import itertools

from kirigemm import hardware
from kirigemm.errors import InputError, InputTypeError, UnavailableError, UnsupportedError
from kirigemm.hardware import Gpu
from kirigemm.kernels.hopper.config import MAX_SPLIT_K
from kirigemm.model import hopper
from kirigemm.model.choice import Choice, Explanation
from kirigemm.problem import Limits, Problem, _flag

_MAX_REMEMBERED = 8192

_remembered: dict[tuple[object, ...], Choice] = {}


def select(
    problem: Problem,
    gpu: str | Gpu | None = None,
    *,
    family: str | None = None,
    sm_budget: int | None = None,
    batch_invariant: bool = False,
) -> Choice:
    """The config that the model expects to be fastest. With no `gpu`, for the current device."""
    if gpu is None:
        gpu = _resolve(None)
    try:
        choice = _remembered.get((problem._key, gpu, family, sm_budget, batch_invariant))
    except (AttributeError, TypeError):
        choice = None  # the checks below say what is wrong
    if choice is None:
        choice = hopper.best(_checked(problem), _resolve(gpu), limits(sm_budget, batch_invariant))
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        _remembered[problem._key, gpu, family, sm_budget, batch_invariant] = choice
    return choice


def limits(sm_budget: int | None, batch_invariant: bool) -> Limits:
    """The caller's limits, checked."""
    return Limits(None if sm_budget is None else _count("sm_budget", sm_budget), _flag("batch_invariant", batch_invariant))


def _count(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputTypeError(f"{name} must be an integer or None, not {value!r}.")
    if value < 1:
        raise InputError(f"{name} must be at least 1, not {value}.")
    return int(value)


def rank(problem: Problem, gpu: str | Gpu | None = None, top: int | None = 5) -> list[Choice]:
    """The best `top` choices, best first. `top=None` gives every one that is not rejected."""
    if top is not None:
        if isinstance(top, bool) or not hasattr(top, "__index__"):
            raise InputTypeError(f"top must be an integer or None, not {top!r}.")
        if top < 1:
            raise InputError(f"top must be at least 1, not {top}.")
    choices = hopper.ranked(_checked(problem), _resolve(gpu), Limits())
    return list(itertools.islice(choices, None if top is None else min(int(top), 2**31)))


def explain(problem: Problem, gpu: str | Gpu | None = None) -> Explanation:
    """The choice with its time terms, the runners-up, and why other candidates were rejected."""
    explanation = hopper.explained(_checked(problem), _resolve(gpu), Limits())
    if not problem.sparse:
        return explanation
    dense = select(dataclasses.replace(problem, sparse=False), gpu)
    return dataclasses.replace(explanation, gain_over_dense=dense.latency_us / explanation.choice.latency_us)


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


def _checked(problem: Problem) -> Problem:
    if not isinstance(problem, Problem):
        raise InputTypeError(f"The problem must be a kirigemm.Problem, not {type(problem).__name__}.")
    return problem
