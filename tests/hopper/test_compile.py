"""Every kernel on the menu, compiled with no GPU. ptxas succeeds even when it ruins one, and only its log says so."""

import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kirigemm import Problem, jit
from kirigemm.dtypes import BF16, INT32
from kirigemm.kernels.epilogue import PLAIN, Fusion
from kirigemm.kernels.hopper.source import source
from kirigemm.kernels.hopper.spec import Spec, menu
from kirigemm.kernels.hopper.tile import SMEM_LIMIT_BYTES, Tile

SPARSE_MULTIPLY = r"[HQI]GMMA\.SP.* R(\d+)(?:, 0x[01])?(?:, gsb0)? ;"
REGISTER_MULTIPLY = r"HGMMA\S* R\d+, R(\d+), gdesc"  # whose A is four registers


def kind(*words, **fields):
    return Problem(1, 1, 1, *words, **fields).kind


def on_menu(kind, rows, columns, fusion=PLAIN, *, swap=True, warpgroups_k=1):
    return menu(kind, swap, fusion)[rows, columns, warpgroups_k]


INT4 = kind(w_dtype="int4", scale_block=128)
BLOCK_FP8 = kind("e4m3", scale_block=128)
GATE = Fusion(activation="silu", gate="halves")

# Other kinds share most of their code with bf16, so each is compiled for the tile that is shortest of registers.
SPECS = [
    *menu(kind(), True).values(),
    *menu(kind(sparse=True), True).values(),
    Spec(Tile(64, 8, kind("fp16", layout="tn"), True)),
    Spec(Tile(128, 256, kind(layout="tn"), False), Fusion(biased=True, activation="gelu"), general=True),
    Spec(Tile(64, 128, kind(), True), Fusion(True, True, BF16, "silu", True), general=True),
    Spec(Tile(256, 128, kind("e4m3", w_dtype="e5m2", out_dtype="e4m3"), True), Fusion(scaled=True)),
    Spec(Tile(256, 96, kind("e4m3", True), True), Fusion(scaled=True)),
    Spec(Tile(256, 192, kind(sparse=True), True), Fusion(biased=True, activation="gelu")),
    Spec(Tile(256, 192, kind("int8", True), True)),
    Spec(Tile(64, 16, kind("int8"), False), Fusion(True, False, INT32, "relu")),
    Spec(Tile(128, 128, kind("tf32", True), True)),
    Spec(Tile(64, 16, kind("e4m3", True, fast_accumulate=True), True)),
    on_menu(INT4, 64, 16, warpgroups_k=2),
    on_menu(INT4, 128, 256),
    on_menu(kind(w_dtype="int4", scale_block=32, scale_dtype="fp16", zero_points=True), 256, 160),
    on_menu(kind("fp16", w_dtype="e2m1", scale_block=16), 128, 16, Fusion(scaled=True)),
    on_menu(kind(w_dtype="e4m3", scale_block=128), 128, 32),
    on_menu(BLOCK_FP8, 128, 160),
    on_menu(BLOCK_FP8, 128, 96),
    on_menu(BLOCK_FP8, 256, 112),
    on_menu(BLOCK_FP8, 128, 128, Fusion(biased=True, activation="gelu"), swap=False),
    on_menu(kind("e4m3"), 128, 128, Fusion(scaled=True)),
    on_menu(BLOCK_FP8, 256, 128, swap=False),
    on_menu(kind(groups=2), 128, 256),
    on_menu(kind("e4m3", scale_block=128, groups=2), 128, 192, swap=False),
    on_menu(kind(sparse=True, groups=2), 256, 192, GATE),
    on_menu(kind(w_dtype="e2m1", scale_block=32, groups=2), 256, 160, GATE._replace(biased=True, gate="interleaved")),
    Spec(Tile(128, 256, kind(), True), workspace=True),
]


@functools.cache
def compiled(spec):
    return jit.compile_source(source(spec), "sm_90")


def disassembly(cubin, folder):
    wheels = (path for root in sys.path for path in Path(root).glob("nvidia/*/bin/nvdisasm"))
    program = next(wheels, None) or shutil.which("nvdisasm") or pytest.skip("needs nvidia-cuda-nvdisasm")
    (folder / "kernel.cubin").write_bytes(cubin)
    return subprocess.run([program, "-c", folder / "kernel.cubin"], capture_output=True, text=True, check=True).stdout


def written(line):
    write = re.search(r" ([A-Z][\w.]+) (?:U?P\w, )?R(\d+),", line)
    if not write or write[1].startswith(("BAR", "ISETP")):
        return set()
    width = 4 if ".128" in write[1] else 2 if re.search(r"\.64|\.WIDE|CS2R", write[1]) else 1
    return set(range(int(write[2]), int(write[2]) + width))


def read_in_flight(line):
    """Gives the registers, other than accumulators, that a multiply may read until it is waited for."""
    if sparse := re.search(SPARSE_MULTIPLY, line):
        return {int(sparse[1])}
    unpacked = re.search(REGISTER_MULTIPLY, line)
    return unpacked and set(range(int(unpacked[1]), int(unpacked[1]) + 4))


def overwritten_operands(listing):
    """Lists the instructions that, on some path, write such a register before a wait has retired its multiply."""
    lines = listing.splitlines()
    labels = {line.strip()[:-1]: place for place, line in enumerate(lines) if line.strip().endswith(":")}
    # A state is a place, and the registers of each group in flight. The last group is not yet committed.
    pending, seen, culprits = [(0, (frozenset(),))], set(), set()
    while pending:
        place, groups = state = pending.pop()
        if state in seen or place == len(lines):
            continue
        seen.add(state)
        line = lines[place]
        if registers := read_in_flight(line):
            groups = (*groups[:-1], groups[-1] | registers, *[frozenset()] * ("gsb0" in line))
            assert len(groups) <= 4, "a loop starts multiplies and never waits"
        elif wait := re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", line):
            groups = groups[-1 - int(wait[1]) :]
        elif any(group & written(line) for group in groups):
            culprits.add(line.strip())
        if branch := re.search(r" BRA\b.*`\((.+)\)", line):
            pending.append((labels[branch[1]], groups))
        if "@" in line or not re.search(r" (BRA `|EXIT ;)", line):
            pending.append((place + 1, groups))
    return sorted(culprits)


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_no_warning_spill_or_serialised_multiply(spec):
    log = compiled(spec).log
    assert not re.search(r"C75\d\d|warning", log), log
    assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, log


@pytest.mark.parametrize("spec", [spec for spec in SPECS if spec.format.name in ("sparse", "narrow")], ids=str)
def test_operand_registers_outlive_their_multiplies(spec, tmp_path):
    listing = disassembly(compiled(spec).cubin, tmp_path)
    assert any(map(read_in_flight, listing.splitlines()))
    assert overwritten_operands(listing) == []


@pytest.mark.parametrize("write", ["VIMNMX.U32 R101, R2, 0x44444444, !PT ;", "LDS.64 R100, [R2] ;"])
@pytest.mark.parametrize(
    "form", [".SP.64x8x32.F32.BF16 R24, gdesc[UR4], R24, R{}, 0x1", ".64x8x16.F32.BF16 R24, R{}, gdesc[UR4], R24"]
)
def test_an_overwritten_operand_is_noticed(write, form):
    multiply, other = (f" HGMMA{form.format(register)}, gsb0 ;" for register in (101, 7))
    wait, wait_for_all_but_one = (f" WARPGROUP.DEPBAR.LE gsb0, 0x{count} ;" for count in (0, 1))
    for lines, overwrites in [
        ((multiply, f" {write}", wait), True),
        ((multiply, wait, f" {write}"), False),
        ((multiply, other, wait_for_all_but_one, f" {write}"), False),
        ((other, multiply, wait_for_all_but_one, f" {write}"), True),
        ((".L_1:", f" {write}", wait, multiply, " @P0 BRA `(.L_1) ;"), True),
        ((multiply, " @P0 BRA `(.L_1) ;", wait, ".L_1:", f" {write}"), True),
        ((multiply, " BRA `(.L_1) ;", f" {write}", ".L_1:"), False),
    ]:
        assert overwritten_operands("\n".join(lines)) == [write] * overwrites


@pytest.mark.parametrize("fusion", [PLAIN, Fusion(True, True, BF16)], ids=["plain", "every table"])
@pytest.mark.parametrize("out", ["bf16", "int32"])
@pytest.mark.parametrize("dtype", ["bf16", "e4m3", "int8", "tf32"])
def test_every_tile_fits_in_shared_memory(dtype, out, fusion):
    for sparse in (False, True):
        for spec in menu(kind(dtype, sparse, out_dtype=out), True, fusion).values():
            assert spec.max_stages(spec.max_ctas_per_sm) >= 2, spec
            assert spec.least_smem_bytes <= SMEM_LIMIT_BYTES[spec.max_ctas_per_sm], spec


@pytest.mark.parametrize("fusion", [PLAIN, Fusion(True, True, BF16), GATE._replace(scaled=True, biased=True)], ids=str)
@pytest.mark.parametrize(
    "weight",
    [
        {},
        {"sparse": True},
        {"w_dtype": "int8", "scale_block": 16, "scale_dtype": "fp32", "zero_points": True},
        {"w_dtype": "int4"},
        {"dtype": "e4m3", "scale_dtype": "fp32"},
    ],
)
def test_every_quantised_or_grouped_tile_fits_in_shared_memory(weight, fusion):
    for groups in (2,) if fusion.gate else (0, 2):
        for spec in menu(kind(**weight, groups=groups), True, fusion).values():
            assert spec.max_stages(spec.max_ctas_per_sm) >= 2, spec
            assert spec.least_smem_bytes <= SMEM_LIMIT_BYTES[spec.max_ctas_per_sm], spec
