"""The core declares the drivers' functions and constants itself. The vendors' headers must agree."""

import subprocess
from pathlib import Path

import pytest
from support.mlir import cuda_toolkit
from support.native_build import ROOT


def check_syntax(name, include):
    command = [
        "c++",
        "-std=c++17",
        "-fsyntax-only",
        f"-I{ROOT / 'native'}",
        f"-I{include}",
        ROOT / "tests/native" / name,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_cuda():
    check_syntax("abi_cuda.cpp", cuda_toolkit() / "include")


def test_hip():
    if not Path("/usr/include/hip/hip_runtime_api.h").exists():
        pytest.skip("needs Debian's libamdhip64-dev")
    check_syntax("abi_hip.cpp", "/usr/include")
