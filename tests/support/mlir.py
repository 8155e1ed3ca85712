"""Lowers MLIR programs with Debian's MLIR, and links them to libmgpu."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support.native_build import ROOT

from kirigemm import runtime

_OWN = ROOT / "tests" / "mgpu" / "programs"
_PUBLIC = ROOT.parent / "shared" / "mlir"
PORTABLE_PROGRAMS = ("streams", "basic", "dyn_smem", "async_axpy")

_CLEAN = "canonicalize,reconcile-unrealized-casts"
_HOST = f"gpu-to-llvm,convert-arith-to-llvm,convert-index-to-llvm,convert-cf-to-llvm,{_CLEAN}"
_NVIDIA = (
    "convert-nvgpu-to-nvvm,convert-scf-to-cf,convert-nvvm-to-llvm,nvvm-attach-target{chip=sm_90a features=+ptx80},"
    f"gpu.module(convert-gpu-to-nvvm,{_CLEAN})"
)
_AMD = (
    "convert-scf-to-cf,rocdl-attach-target{chip=gfx942},"
    f"gpu.module(convert-gpu-to-rocdl{{chipset=gfx942 runtime=HIP}},{_CLEAN})"
)


def tool(name: str, version: int = 22) -> Path:
    path = Path(f"/usr/lib/llvm-{version}/bin/{name}")
    if not path.exists():
        pytest.skip(f"needs {name} from LLVM {version}: see .ci/apt-packages")
    return path


def lower(program: str, target: str, folder: Path, version: int = 22) -> Path:
    """The program in the LLVM dialect, with its kernels as "ptx", "cubin" or "gfx942"."""
    source = next((path for home in (_OWN, _PUBLIC) if (path := home / f"{program}.mlir").exists()), None)
    if source is None:
        pytest.skip(f"needs ../shared/mlir/{program}.mlir")
    if target == "gfx942":
        (folder / "llvm" / "bin").mkdir(parents=True, exist_ok=True)  # all that MLIR wants of ROCm is a linker there
        (folder / "llvm" / "bin" / "ld.lld").symlink_to(tool("ld.lld"))
        device, binary = _AMD, f"format=bin toolkit={folder}"
    else:
        device, binary = _NVIDIA, "format=isa" if target == "ptx" else f"format=bin toolkit={cuda_toolkit()}"
    lowered = folder / f"{program}-{target}-{version}.mlir"
    passes = f"--pass-pipeline=builtin.module({device},{_HOST},gpu-module-to-binary{{{binary}}})"
    subprocess.run([tool("mlir-opt", version), source, passes, "-o", lowered], check=True)
    return lowered


def executable(program: str, target: str, folder: Path, version: int = 22) -> Path:
    """The program, compiled and linked to the installed libmgpu."""
    lowered = lower(program, target, folder, version)
    text, code, linked = (lowered.with_suffix(suffix) for suffix in (".ll", ".o", ""))
    subprocess.run([tool("mlir-translate", version), "--mlir-to-llvmir", lowered, "-o", text], check=True)
    subprocess.run([tool("llc", version), "-relocation-model=pic", "-filetype=obj", text, "-o", code], check=True)
    subprocess.run(["cc", code, runtime.mgpu_path(), "-o", linked], check=True)
    return linked


def runner_command(program: str, target: str, folder: Path) -> list[str | Path]:
    """The command that runs the program through mlir-runner, which prints what main returns."""
    lowered = lower(program, target, folder)
    return [tool("mlir-runner"), lowered, f"--shared-libs={runtime.mgpu_path()}", "--entry-point-result=i32"]


def cuda_toolkit() -> Path:
    """The folder of a CUDA toolkit. Only tests use one."""
    ptxas = shutil.which("ptxas")
    homes = [os.environ.get("CUDA_HOME"), ptxas and Path(ptxas).resolve().parents[1], *Path("/usr/local").glob("cuda*")]
    for home in filter(None, homes):
        if (Path(home) / "bin" / "ptxas").exists() and (Path(home) / "include" / "cuda.h").exists():
            return Path(home)
    pytest.skip("needs a CUDA toolkit: set CUDA_HOME")
