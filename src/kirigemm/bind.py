"""Joins the compiler and the runtime: from the description of a launch to something that can be called."""

import functools

from kirigemm import jit, runtime
from kirigemm.launch import Launch, Source
from kirigemm.runtime.launcher import Launcher


def bind(launch: Launch, device: int) -> Launcher:
    """A launcher on `device`. A process compiles and loads each kernel once, however many launches share it."""
    return Launcher(launch, _cubin(launch.source, device), device)


@functools.cache  # bounded by the menu of kernels
def _cubin(source: Source, device: int) -> bytes:
    return jit.cubin(source, runtime.device_info(device).arch)
