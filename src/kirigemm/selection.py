"""`select`, `rank` and `explain`: the model's answers, for a named GPU or the one present."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from kirigemm import hardware, runtime
from kirigemm.errors import UnsupportedError
from kirigemm.hardware import Gpu
from kirigemm.kernels.hopper import Config
from kirigemm.kernels.hopper.candidates import candidates
from kirigemm.model.latency import RESOURCES, model
from kirigemm.problem import Problem


@dataclass(frozen=True)
class Choice:
    config: Config
    latency_us: float
    bound: str
    evidence: str

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class Explanation:
    choice: Choice

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def select(problem: Problem, gpu: str | Gpu | None = None) -> Choice:
    return rank(problem, gpu, top=1)[0]


def rank(problem: Problem, gpu: str | Gpu | None = None, top: int | None = 5) -> list[Choice]:
    card = _resolve(gpu)
    m, n, k = max(problem.m, 1), max(problem.n, 1), max(problem.k, 1)
    priced = model(card, problem.sparse)
    latencies, terms = priced.latencies_us(m, n, k), priced.terms_us(m, n, k)
    choices: list[Choice] = []
    for index in latencies.argsort(kind="stable"):
        candidate = candidates(problem.sparse)[index]
        if candidate.rejection(m, n, k, card) is None:
            bound = RESOURCES[terms[:, index].argmax()]
            choices.append(Choice(candidate.config(m, n, card), float(latencies[index]), bound, card.evidence))
            if len(choices) == top:
                break
    return choices


def explain(problem: Problem, gpu: str | Gpu | None = None) -> Explanation:
    return Explanation(select(problem, gpu))


def _resolve(gpu: str | Gpu | None) -> Gpu:
    if gpu is None:
        return present_gpu(runtime.current_device())
    return gpu if isinstance(gpu, Gpu) else hardware.profile(gpu)


@functools.cache
def present_gpu(ordinal: int) -> Gpu:
    """The nearest profile to a card in this machine, with the card's own SM count, L2 size and cluster capacities."""
    info = runtime.device_info(ordinal)
    if tuple(info.compute_capability) != (9, 0):
        raise UnsupportedError(f"GPU {ordinal} is a {info.name} ({info.arch}), but the kernels need Hopper (sm_90).")
    nearest = hardware.profile("h200" if "H200" in info.name else "h100-sxm")
    return dataclasses.replace(
        nearest,
        title=info.name,
        evidence=nearest.evidence if info.sm_count == nearest.sm_count else "datasheet",
        sm_count=info.sm_count,
        l2_bytes=info.l2_bytes,
        cluster_capacity=tuple(runtime.cluster_capacity(ordinal, size) for size in range(1, 17)),
    )
