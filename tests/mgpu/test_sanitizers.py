"""The core and libmgpu under AddressSanitizer and ThreadSanitizer."""

import platform
import subprocess

import pytest
from support.fake_gpu import FakeGpu
from support.mgpu import image
from support.native_build import ROOT, build

NATIVE = ROOT / "native"
FOLDERS = (NATIVE / "core", NATIVE / "mgpu")


def without_address_randomisation() -> list[str]:
    """The sanitizers of GCC 12 fail to start at the address entropy of recent kernels."""
    prefix = ["setarch", platform.machine(), "-R"]
    return prefix if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0 else []


@pytest.mark.parametrize("vendor", ["cuda", "hip"])
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_many_threads_are_clean(sanitizer, vendor, tmp_path):
    files = [path for folder in FOLDERS for path in sorted(folder.iterdir())]
    sources = [*(path for path in files if path.suffix == ".cpp"), ROOT / "tests" / "native" / "stress.cpp"]
    flags = f"-I{NATIVE}", "-g1", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-ldl"
    (tmp_path / "image").write_bytes(image(vendor))
    program = build("stress", sources, *flags, headers=files)
    run = FakeGpu(vendor, devices=2, record=False).run(*without_address_randomisation(), program, tmp_path / "image")
    assert "Sanitizer" not in run.stderr
