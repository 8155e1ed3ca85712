"""Opens NVIDIA's shared libraries, wherever pip or the system put them."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path


def open_first(wheel_folders: Mapping[str, str]) -> ctypes.CDLL | None:
    """One of the named libraries: a copy already in the process, or else a wheel's, or else the system's.

    `wheel_folders` maps each file name, best first, to the folder in which its wheel installs it.
    """
    for name, mode in _candidates(wheel_folders):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name, mode)
    return None


def _candidates(wheel_folders: Mapping[str, str]) -> Iterator[tuple[str, int]]:
    # A copy that torch or CuPy has loaded is of the CUDA version that works with this driver.
    for name in wheel_folders:
        yield name, os.RTLD_NOLOAD
    for root in sys.path:
        for name, folder in wheel_folders.items():
            if os.path.isfile(path := Path(root, folder, name)):
                yield str(path.absolute()), os.RTLD_LOCAL
    for name in wheel_folders:
        yield name, os.RTLD_LOCAL
