"""How far the model's times have been from measured ones. Tests hold each figure to the page that publishes it."""

from typing import NamedTuple

from kirigemm import dtypes, hardware
from kirigemm.problem import Problem


class KnownError(NamedTuple):
    median: float  # of |predicted / measured - 1| for one GEMM, on shapes that no fit has seen
    against: str


_DENSE = "these kernels' timings in bf16"
_SPARSE = "these kernels' timings in 2:4 bf16"
_OTHER = "their timings in other types, layouts and batches"
_NVIDIA = "public timings of NVIDIA's library in bf16, not of these kernels"

# By card, family and `_group`.
KNOWN_ERRORS: dict[tuple[str, str | None, str], KnownError] = {
    ("h200", "hopper", "dense"): KnownError(0.043, _DENSE),
    ("h200", "hopper", "2:4"): KnownError(0.030, _SPARSE),
    ("h200", "hopper", "other"): KnownError(0.047, _OTHER),
    ("h100-sxm", "hopper", "dense"): KnownError(0.052, _DENSE),
    ("h100-sxm", "hopper", "2:4"): KnownError(0.040, _SPARSE),
    ("h100-sxm", "hopper", "other"): KnownError(0.053, _OTHER),
    ("a100", "portable", "dense"): KnownError(0.120, _NVIDIA),
    ("l40s", "portable", "dense"): KnownError(0.096, _NVIDIA),
    ("mi355x", "triton", "dense"): KnownError(0.120, "public timings of AITER in bf16, not of these kernels"),
    ("mi300x", None, "FP8 in blocks"): KnownError(0.062, "public timings of AITER in block-scaled FP8"),
}


def known_error(gpu: hardware.Gpu, family: str | None, problem: Problem) -> KnownError | None:
    """None where nothing like it has been measured, as on any card but a built-in one that is unchanged."""
    found = KNOWN_ERRORS.get((gpu.name, family, _group(problem)))
    return found if found and gpu is hardware.profile(gpu.name) else None


def _group(problem: Problem) -> str:
    kind = problem.kind
    if kind.scale_block and kind.x.bits == 8 and not kind.sparse:
        return "FP8 in blocks"
    is_plain = kind.x in (dtypes.BF16, dtypes.FP16) and kind.out is kind.x and kind.layout == "nt"
    if not is_plain or problem.batch > 1 or problem.n % 8:
        return "other"
    return "2:4" if kind.sparse else "dense"
