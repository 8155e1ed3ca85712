"""Timings are keyed by the machine code and the launch that ran."""

import collections
import dataclasses
import gzip
from pathlib import Path

import pytest
from support.compilers import pinned

import kirigemm as kg
from kirigemm import hardware
from kirigemm.calibration import fingerprint, freshness, timings
from kirigemm.errors import UnavailableError
from kirigemm.kernels.gemm import packed
from kirigemm.launch import Launch, Pointer, Source, TensorMap
from kirigemm.lowering import steps

FOLDER = Path(__file__).parents[2] / "timings"
MOST_KERNELS = 28
KERNEL = 'extern "C" __global__ void scale(float* values) { values[threadIdx.x] *= 3.f; }'


def sampled_kernels(sweeps):
    """Takes the kernels of each kind in turn, in an order that does not follow their size."""
    by_kind = collections.defaultdict(set)
    for measured in sweeps:
        for problem, by_config in measured.fingerprints.items():
            by_kind[problem.kind].update(each.code for each in by_config.values())
    turns = sorted(turn for codes in by_kind.values() for turn in enumerate(sorted(codes)))
    return {code for _, code in turns[:MOST_KERNELS]}


@pytest.fixture(scope="module")
def sweeps():
    paths = sorted(set(FOLDER.glob("*.csv.gz")) - set(FOLDER.glob("*triton*")))
    return {path.name: timings.read(path) for path in paths}


def sampled_changes(sweeps):
    """Says, for each file, what has changed among one launch in 40 and a few kernels of each kind."""
    codes, found = sampled_kernels(sweeps.values()), {}
    for name, measured in sweeps.items():
        rows = freshness.rows(measured)
        by_code = {measured.fingerprints[row.problem][row.config].code: row for row in rows}
        changes = freshness.stale_launches(measured, rows[::40])
        changes |= freshness.stale(measured, (by_code[code] for code in codes & by_code.keys()), pinned("13.0"))
        found[name] = set(changes.values())
    return found


def test_a_sweep_of_the_latest_day_is_fresh(sweeps):
    latest = max(measured.date for measured in sweeps.values())
    changes = sampled_changes({name: measured for name, measured in sweeps.items() if measured.date == latest})
    assert not all(changes.values()), "The kernels changed. Sweep again, as docs/model.md describes."


def test_a_profile_with_stale_timings_says_that_it_is_out_of_date(sweeps):
    unmarked = {
        name: measured
        for name, measured in sweeps.items()
        if "out of date" not in hardware.profile(measured.profile).origins["constants"]
    }
    assert {name: changes for name, changes in sampled_changes(unmarked).items() if changes} == {}


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [("scale", "triple", True), ("values", "cells", True), ("{", "{ // note\n", True), ("3.f", "5.f", False)],
)
def test_only_instructions_name_the_code(old, new, is_same):
    before, after = (fingerprint.code_hash([Source("scale", text)]) for text in (KERNEL, KERNEL.replace(old, new)))
    assert (before == after) == is_same


def test_every_argument_but_the_addresses_names_the_launch():
    tensor = TensorMap(0, 2, (64, 64), (128,), (64, 8))
    launch = Launch(Source("scale", KERNEL), (4, 1, 1), 128, (tensor, Pointer(2), b"\1\2"))

    def named(**fields):
        return fingerprint.launch_hash(steps.Steps((steps.Step(dataclasses.replace(launch, **fields), ()),)))

    assert named() == named(source=Source("other", "")) == named(parameters=(tensor, Pointer(5), b"\1\2\0", bytes(4)))
    changed = [
        named(grid=(5, 1, 1)),
        named(smem_bytes=1024),
        named(dependent=True),
        named(parameters=(tensor, Pointer(2), b"\1\3")),
        named(parameters=(dataclasses.replace(tensor, l2_promotion_bytes=128), Pointer(2), b"\1\2")),
    ]
    assert len({named(), *changed}) == 6


@pytest.fixture
def measured():
    gpu, problem = kg.gpu("h200"), kg.Problem(8, 256, 512)
    configs = [kg.Config(tile_m=m, tile_n=64, swap=True, stages=stages) for m in (8, 16) for stages in (2, 3)]
    prints = {config: fingerprint.of(steps.build(packed(problem), gpu, config)) for config in configs}
    stamp = (gpu.title, gpu.name, gpu.cluster_capacity, "2026-01-01", fingerprint.nvrtc_release())
    return timings.Timings(*stamp, {problem: dict.fromkeys(configs, 2.5)}, {problem: prints})


def test_a_changed_kernel_makes_only_its_own_rows_stale(measured, monkeypatch, tmp_path):
    timings.write(measured, tmp_path / "sweep.csv.gz")
    measured = timings.read(tmp_path / "sweep.csv.gz")
    rows, build = freshness.rows(measured), steps.build
    assert freshness.stale(measured, rows) == {}

    def edited(gemm, gpu, config):
        built = build(gemm, gpu, config)
        change = (
            {"source": Source("scale", KERNEL)}
            if config.tile_m == 16
            else {"threads": 32}
            if config.stages == 3
            else {}
        )
        return built._replace(steps=[s._replace(launch=dataclasses.replace(s.launch, **change)) for s in built.steps])

    monkeypatch.setattr(steps, "build", edited)
    changes = {(row.config.tile_m, row.config.stages): why for row, why in freshness.stale(measured, rows).items()}
    assert {key: "machine code" in why for key, why in changes.items()} == {(8, 3): False, (16, 2): True, (16, 3): True}


def test_another_compiler_cannot_judge(measured):
    with pytest.raises(UnavailableError, match=r"need NVRTC 11\.0\.1"):
        freshness.stale(dataclasses.replace(measured, nvrtc="11.0.1"), [])


def test_a_file_from_before_a_field_takes_its_default(tmp_path):
    (tmp_path / "old.csv.gz").write_bytes(
        gzip.compress(
            b'# {"format": "kirigemm timings", "version": 1, "card": "H200", "profile": "h200", '
            b'"cluster_capacity": [132], "date": "2026-01-01", "code": "f106e7244c00"}\n'
            b"m,n,k,sparse,tile_m,tile_n,swap,stages,us\n1,256,512,1,8,64,1,3,2.5\n"
        )
    )
    old = timings.read(tmp_path / "old.csv.gz")
    config = kg.Config(tile_m=8, tile_n=64, swap=True, stages=3)
    assert old.times_us == {kg.Problem(1, 256, 512, sparse=True): {config: 2.5}}
    assert len(freshness.stale_launches(old, freshness.rows(old))) == 1


def test_a_quantised_problem_reads_back(measured, tmp_path):
    problem = kg.Problem(4, 256, 512, w_dtype="int4", scale_block=64, scale_dtype="fp16", zero_points=True, groups=3)
    measured.times_us[problem] = next(iter(measured.times_us.values()))
    timings.write(measured, tmp_path / "sweep.csv.gz")
    assert timings.read(tmp_path / "sweep.csv.gz") == measured
