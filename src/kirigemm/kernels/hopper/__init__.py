"""The Hopper family: one TMA and wgmma kernel, dense or 2:4 sparse, compiled once for each tile of a short menu."""

from kirigemm import dtypes
from kirigemm.hardware import Gpu
from kirigemm.kernels.hopper.arguments import launch
from kirigemm.kernels.hopper.config import Config
from kirigemm.problem import Kind

__all__ = ["Config", "launch", "layout_read", "refusal"]


def refusal(kind: Kind, gpu: Gpu) -> str | None:
    """Why the family cannot run that kind of product on that card, if it cannot."""
    if gpu.arch != "sm_90":
        return f"The Hopper kernels need an sm_90 card, and {gpu.title} is {gpu.arch}."
    if kind.x is dtypes.FP32:
        return "The Hopper kernels multiply fp32 only as TF32."
    if kind.x not in dtypes.INPUTS or kind.w not in dtypes.INPUTS or kind.out not in dtypes.OUTPUTS:
        return f"The Hopper kernels do not multiply {kind.x} by {kind.w} into {kind.out}."
    return "The Hopper kernels do not take block scales." if kind.scale_block else None


def layout_read(kind: Kind) -> str:
    """wgmma transposes only 16-bit elements."""
    return kind.layout if kind.x.bits == 16 else "nt"
