"""What a comparison with other libraries found, its summary, and its CSV. Needs neither a GPU nor torch."""

import csv
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kirigemm.bench.suite import Shape

CSV_VERSION = 1

LABELS = {"dense": "kirigemm", "cublas": "cuBLAS", "sparse": "kirigemm 2:4", "cusparselt": "cuSPARSELt"}
OURS = ("dense", "sparse")
# Each speed that is reported: one of ours, over a peer.
PAIRS = (("dense", "cublas"), ("sparse", "cublas"), ("sparse", "cusparselt"))


@dataclass
class Result:
    """One shape. The dictionaries are keyed as `LABELS` is; a contender has a time or a failure."""

    shape: Shape
    group: str  # the shapes of a group are averaged together
    times_us: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    predicted_us: dict[str, float] = field(default_factory=dict)
    configs: dict[str, str] = field(default_factory=dict)

    def speed(self, ours: str, peer: str) -> float | None:
        """How many times as fast as `peer` ours was, if both ran."""
        if ours not in self.times_us or peer not in self.times_us:
            return None
        return self.times_us[peer] / self.times_us[ours]


@dataclass(frozen=True)
class Summary:
    """The speed of one of ours over a peer, on the shapes where both ran."""

    ours: str
    peer: str
    means: dict[str, float]  # geometric, by group
    shapes: int
    worst: float
    worst_shape: Shape

    @property
    def title(self) -> str:
        return f"{LABELS[self.ours]} over {LABELS[self.peer]}"


def summarise(results: Sequence[Result]) -> list[Summary]:
    summaries = []
    for ours, peer in PAIRS:
        speeds = [(speed, result) for result in results if (speed := result.speed(ours, peer)) is not None]
        if not speeds:
            continue
        groups: dict[str, list[float]] = {}
        for speed, result in speeds:
            groups.setdefault(result.group, []).append(speed)
        means = {group: statistics.geometric_mean(values) for group, values in groups.items()}
        worst, where = min(speeds, key=lambda pair: pair[0])
        summaries.append(Summary(ours, peer, means, len(speeds), worst, where.shape))
    return summaries


def to_dict(results: Sequence[Result], stamp: Mapping[str, str]) -> dict[str, Any]:
    return {
        "stamp": dict(stamp),
        "results": [asdict(result) for result in results],
        "summary": [asdict(summary) for summary in summarise(results)],
    }


def write_csv(path: Path, results: Iterable[Result], stamp: Mapping[str, str]) -> None:
    """One row for each shape. Every row carries the stamp, so that rows of several runs can be joined."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, [*_row(Result((0, 0, 0), "")), *stamp, "csv_version"], lineterminator="\n")
        writer.writeheader()
        writer.writerows({**_row(result), **stamp, "csv_version": CSV_VERSION} for result in results)


def _row(result: Result) -> dict[str, object]:
    def rounded(value: float | None) -> str:
        return "" if value is None else f"{value:.3f}"

    return {
        **dict(zip("mnk", result.shape, strict=True)),
        "group": result.group,
        **{f"{name}_us": rounded(result.times_us.get(name)) for name in LABELS},
        **{f"{ours}_over_{peer}": rounded(result.speed(ours, peer)) for ours, peer in PAIRS},
        **{f"{name}_predicted_us": rounded(result.predicted_us.get(name)) for name in OURS},
        **{f"{name}_config": result.configs.get(name, "") for name in (*OURS, "cusparselt")},
        # Our own word comes first, so that a spreadsheet never takes a library's message for a formula.
        "failures": "; ".join(f"{name}: {reason}" for name, reason in result.failures.items()),
    }
