"""Every kernel on the menu, compiled with no GPU. ptxas succeeds even when it ruins one, and only its log says so."""

import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kirigemm import jit
from kirigemm.dtypes import BF16, FP16
from kirigemm.kernels.hopper.source import source
from kirigemm.kernels.hopper.tile import menu

TILES = [*menu(False).values(), *menu(True).values()]


@functools.cache
def compiled(tile, dtype):
    return jit.compile_source(source(tile, dtype), "sm_90")


def disassembly(cubin, folder):
    wheels = (path for root in sys.path for path in Path(root).glob("nvidia/*/bin/nvdisasm"))
    program = next(wheels, None) or shutil.which("nvdisasm") or pytest.skip("needs nvidia-cuda-nvdisasm")
    (folder / "kernel.cubin").write_bytes(cubin)
    return subprocess.run([program, "-c", folder / "kernel.cubin"], capture_output=True, text=True, check=True).stdout


def overwritten_metadata(listing):
    """Instructions that write a sparse multiply's metadata register between that multiply and the next wait."""
    in_flight, culprits = set(), []
    for line in listing.splitlines():
        if multiply := re.search(r"HGMMA\.SP.* R(\d+), 0x[01]", line):
            in_flight.add(int(multiply[1]))
        elif "WARPGROUP.DEPBAR" in line:
            in_flight.clear()
        elif write := re.search(r" ([A-Z][\w.]+) (?:U?P\w, )?R(\d+),", line):
            width = 4 if ".128" in write[1] else 2 if re.search(r"\.64|\.WIDE|CS2R", write[1]) else 1
            if not write[1].startswith(("BAR", "ISETP")) and in_flight & set(
                range(int(write[2]), int(write[2]) + width)
            ):
                culprits.append(line.strip())
    return culprits


# The two types differ in one instruction's name, so fp16 is compiled for the smallest and largest tiles alone.
@pytest.mark.parametrize(
    ("tile", "dtype"),
    [*((tile, BF16) for tile in TILES), (TILES[0], FP16), (TILES[-1], FP16)],
    ids=lambda value: getattr(value, "name", None) or str(value),
)
def test_no_warning_spill_or_serialised_multiply(tile, dtype):
    log = compiled(tile, dtype).log
    assert not re.search(r"C75\d\d|warning", log), log
    assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, log


@pytest.mark.parametrize("tile", menu(True).values(), ids=str)
def test_metadata_registers_outlive_their_multiplies(tile, tmp_path):
    listing = disassembly(compiled(tile, BF16).cubin, tmp_path)
    assert re.search(r"HGMMA\.SP.* R\d+, 0x1", listing)
    assert overwritten_metadata(listing) == []


@pytest.mark.parametrize("write", ["VIMNMX.U32 R101, R2, 0x44444444, !PT ;", "LDS.64 R100, [R2] ;"])
def test_an_overwritten_metadata_register_is_noticed(write):
    multiply, wait = (
        " HGMMA.SP.64x8x32.F32.BF16 R24, gdesc[UR4], R24, R101, 0x1, gsb0 ;",
        " WARPGROUP.DEPBAR.LE gsb0, 0x0 ;",
    )
    assert overwritten_metadata(f"{multiply}\n {write}\n{wait}") == [write]
    assert overwritten_metadata(f"{multiply}\n{wait}\n {write}") == []
