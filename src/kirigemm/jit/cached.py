"""The compiler behind the cache."""

from kirigemm.jit import cache, nvrtc, triton
from kirigemm.launch import Source, TritonSource


def cubin(source: Source, arch: str) -> bytes:
    """The machine code of `source` for a card such as "sm_90", compiled only if the cache lacks it.

    Callers that miss at the same moment each compile, and publish the same bytes: there is no lock to be left held.
    """
    key = _key(source, arch)
    code = cache.read(key)
    if code is None:
        code = (
            triton.code(source, arch) if isinstance(source, TritonSource) else nvrtc.compile_source(source, arch).cubin
        )
        cache.write(key, code)
    return code


def is_cached(source: Source, arch: str) -> bool:
    return cache.read(_key(source, arch)) is not None


def _key(source: Source, arch: str) -> str:
    if isinstance(source, TritonSource):
        return cache.key(triton.version(), arch, repr(source))
    return cache.key(nvrtc.version(), *nvrtc.options(source, arch), source.entry, source.text)
