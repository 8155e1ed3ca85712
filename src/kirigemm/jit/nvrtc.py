"""Finds NVRTC and compiles with it.

It is called through ctypes, which releases the GIL. Importing cuda-bindings for these few functions would take ten
times as long as loading the library does, and the first call of every process would pay for it.
"""

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kirigemm.errors import CompileError, InputError, UnavailableError
from kirigemm.jit.fork import delays_fork
from kirigemm.jit.libraries import open_first
from kirigemm.launch import Source

# Each major version's library, and where its wheel puts it.
_WHEEL_FOLDERS = {"libnvrtc.so.13": "nvidia/cu13/lib", "libnvrtc.so.12": "nvidia/cuda_nvrtc/lib"}
_RTLD_DI_ORIGIN = 6  # asks dlinfo for the folder that a library came from
_PATH_MAX = 4096


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str  # warnings, and ptxas's account of registers, spills and stack


def version() -> str:
    """The version of the NVRTC in use, such as "13.0"."""
    return "{}.{}".format(*_version())


def options(source: Source, arch: str) -> tuple[str, ...]:
    """The command line that compiles `source` for a card of `arch`."""
    target = source.arch or arch
    # A virtual architecture such as compute_90 would compile without complaint, to an empty cubin.
    if not re.fullmatch(r"sm_\d+[a-z]?", target):
        raise InputError(f"The architecture must be like 'sm_90' or 'sm_90a', not {target!r}.")
    flags = [f"--gpu-architecture={target}", "--std=c++20", "--device-as-default-execution-space", "--ptxas-options=-v"]
    if _version() >= (12, 4):
        flags.append("--minimal")  # leaves out textures and device-side launches, which only take time to parse
    if _version() >= (12, 9):
        flags.append("--no-cache")  # NVRTC's own cache starts the driver, after which a forked child has no GPU
    return tuple(flags)


def compile_source(source: Source, arch: str) -> Compiled:
    """Compiles without the cache. Threads that call it run in parallel."""
    flags = [flag.encode() for flag in options(source, arch)]
    with delays_fork(), _program(source) as program:
        status = _library().nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"NVRTC {version()} could not compile {source.entry} ({_reason(status)}):\n{log}")
        return Compiled(_output(program, "CUBIN"), log)


@contextlib.contextmanager
def _program(source: Source) -> Iterator[ctypes.c_void_p]:
    program = ctypes.c_void_p()
    name = f"{source.entry}.cu"
    _call("nvrtcCreateProgram", ctypes.byref(program), source.text.encode(), name.encode(), 0, None, None)
    try:
        yield program
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{kind}", program, buffer)
    return buffer.raw


@functools.cache
def _version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    with delays_fork():
        _call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise CompileError(f"{function} failed: {_reason(status)}.")


def _reason(status: int) -> str:
    describe = _library().nvrtcGetErrorString
    describe.restype = ctypes.c_char_p
    return str(describe(status).decode())


@functools.cache
def _library() -> ctypes.CDLL:
    library = open_first(_WHEEL_FOLDERS)
    if library is None:
        raise UnavailableError(
            "NVRTC, the compiler of the GPU kernels, is not installed. "
            "Run `pip install nvidia-cuda-nvrtc` (or nvidia-cuda-nvrtc-cu12, for a CUDA 12 driver)."
        )
    _load_builtins(library)
    return library


def _load_builtins(library: ctypes.CDLL) -> None:
    """NVRTC opens this companion by its bare name, which finds a wheel's copy only if it is loaded already."""
    folder = ctypes.create_string_buffer(_PATH_MAX)
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_ORIGIN, folder)
    for path in Path(os.fsdecode(folder.value)).glob("libnvrtc-builtins.so.*"):
        with contextlib.suppress(OSError):  # a system's folder may hold broken copies of other versions
            ctypes.CDLL(str(path))
