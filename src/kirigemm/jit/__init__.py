"""Source to cubin, through NVRTC and a disk cache. Needs no GPU."""

from kirigemm.jit import cache, nvrtc
from kirigemm.jit.cache import cache_dir
from kirigemm.jit.nvrtc import Compiled, compile_source
from kirigemm.launch import Source

__all__ = ["Compiled", "cache_dir", "compile_source", "cubin"]


def cubin(source: Source, arch: str) -> bytes:
    """The machine code of `source` for a card such as "sm_90", compiled only if the cache lacks it.

    Callers that miss at the same moment each compile, and publish the same bytes: there is no lock to be left held.
    """
    key = cache.key(nvrtc.version(), *nvrtc.options(source, arch), source.entry, source.text)
    code = cache.read(key)
    if code is None:
        code = compile_source(source, arch).cubin
        cache.write(key, code)
    return code
