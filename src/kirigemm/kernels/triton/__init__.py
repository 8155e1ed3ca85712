"""Triton kernels: what anyone's config costs, and our own family."""

from kirigemm.kernels.triton.config import TritonConfig as Config
from kirigemm.kernels.triton.resources import ALIGNED, Alignment, tiled

__all__ = ["ALIGNED", "Alignment", "Config", "tiled"]
