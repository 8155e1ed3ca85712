"""The Hopper family: one TMA and wgmma kernel, dense or 2:4 sparse, compiled once for each tile of a short menu."""

from kirigemm.kernels.hopper.arguments import launch
from kirigemm.kernels.hopper.config import Config

__all__ = ["Config", "launch"]
