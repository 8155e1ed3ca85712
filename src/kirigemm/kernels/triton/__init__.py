"""Triton kernels: what anyone's config costs, and our own family."""

from kirigemm.kernels.triton.config import TritonConfig as Config

__all__ = ["Config"]
