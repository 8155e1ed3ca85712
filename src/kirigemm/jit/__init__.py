"""Source to cubin, through NVRTC and a disk cache. Needs no GPU."""

from kirigemm.jit.cache import cache_dir
from kirigemm.jit.cached import cubin, is_cached
from kirigemm.jit.nvrtc import Compiled, compile_source
from kirigemm.jit.parallel import compile_all

__all__ = ["Compiled", "cache_dir", "compile_all", "compile_source", "cubin", "is_cached"]
