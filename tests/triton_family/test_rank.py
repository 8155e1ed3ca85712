"""`kg.triton.rank`."""

import itertools
import math
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.fake_gpu import FakeGpu

import kirigemm as kg
from kirigemm import hardware
from kirigemm.errors import InputError, InputTypeError, UnsupportedError

LARGE, THIN = kg.Problem(4096, 4096, 4096), kg.Problem(16, 4096, 4096)


def config(m, n, k, warps=4, stages=3, **more):
    return {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "num_warps": warps, "num_stages": stages, **more}


GRID = [config(*each) for each in itertools.product((16, 64, 256), (32, 128), (32, 128), (4, 8), (1, 2, 4))]


def test_the_same_objects_come_back_less_those_that_cannot_launch():
    small, large, too_large = config(16, 32, 128, stages=4), config(128, 256, 64, 8), config(256, 256, 128, 8, 4)
    for problem, expected in ((LARGE, [large, small]), (THIN, [small, large])):
        ranked = kg.triton.rank(problem, "h200", iter([too_large, small, large]))
        assert list(map(id, ranked)) == list(map(id, expected))
    assert kg.triton.rank(LARGE, "h200", []) == kg.triton.rank(LARGE, "h200", [too_large]) == []


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        (config(128, 128, 64, 4, 3), config(128, 128, 64, 4, 1)),  # no pipeline
        (config(128, 256, 64, 8), config(128, 256, 64, 4)),  # spills
        (config(128, 64, 64, 4), config(128, 64, 64, 2)),  # no wgmma
    ],
)
def test_stages_spills_and_warps_count(better, worse):
    assert kg.triton.rank(LARGE, "h200", [worse, better]) == [better, worse]


def test_a_split_pays_only_where_tiles_are_few():
    whole, split = config(64, 64, 64, SPLIT_K=1), config(64, 64, 64, SPLIT_K=16)
    assert kg.triton.rank(kg.Problem(64, 256, 65536), "h200", [whole, split])[0] is split
    assert kg.triton.rank(kg.Problem(4096, 4096, 1024), "h200", [split, whole])[0] is whole


@pytest.mark.parametrize(
    ("problem", "gpu", "given", "launches"),
    [
        (LARGE, "h200", config(128, 256, 64, 8, 4), True),
        (LARGE, "h200", config(128, 256, 64, 8, 5), False),
        (LARGE, "a100", config(128, 256, 64, 8, 4), True),  # one buffer fewer than stages
        (LARGE, "l4", config(128, 256, 64, 8, 4), False),
        (LARGE, "mi300x", config(256, 256, 64, 8, 2), True),
        (LARGE, "mi300x", config(256, 256, 64, 8, 3), False),
        (LARGE, "mi300x", config(64, 64, 64, 32, 2), False),
        (LARGE, "h200", config(256, 256, 64, 16, 3), False),  # ptxas refuses
        (LARGE, "h200", config(96, 64, 64), False),
        (LARGE, "h200", config(2**40, 64, 64), False),
        (LARGE, "a100", config(64, 64, 64, num_ctas=2), False),
        (kg.Problem(64, 64, 64, "e4m3"), "h200", config(64, 64, 16), False),
        (kg.Problem(4096, 4096, 4097), "h200", config(128, 256, 64, 8, 5), True),  # not pipelined, so one buffer
    ],
)
def test_what_can_launch(problem, gpu, given, launches):
    assert bool(kg.triton.rank(problem, gpu, [given])) == launches


@pytest.mark.parametrize("gpu", hardware.profile_names())
def test_the_order_given_does_not_matter(gpu):
    draw = random.Random(gpu)
    configs = [dict(each, waves_per_eu=waves) for each in draw.sample(GRID, 20) for waves in (1, 2)]
    for problem in (THIN, kg.Problem(0, 0, 0), kg.Problem(*(draw.randrange(1, 9999) for _ in range(3)))):
        ranked = kg.triton.rank(problem, gpu, configs)
        assert ranked
        assert kg.triton.rank(problem, gpu, draw.sample(configs, len(configs))) == ranked


def test_every_spelling_is_ranked_alike():
    def places(respell, names=None):
        configs = [respell(*each.values()) for each in GRID]
        return [configs.index(each) for each in kg.triton.rank(LARGE, "a100", configs, names=names)]

    def spelt(*keys):
        return lambda *values: dict(zip((*keys, "num_warps", "num_stages"), values, strict=True))

    expected = places(config)
    assert places(spelt("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")) == expected
    assert places(spelt("block_m", "tile_n", "BK")) == expected
    assert places(spelt("P", "Q", "R"), {"BLOCK_M": "P", "Q": "BLOCK_N", "block_k": "R"}) == expected
    assert places(spelt("BLOCK_N", "BLOCK_M", "BLOCK_K"), {"BLOCK_M": "BLOCK_N", "BLOCK_N": "BLOCK_M"}) == expected
    assert places(kg.TritonConfig) == expected


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((LARGE, "h200", [{"BLOCK_M": 64, "BLOCK_N": 64}]), InputError, "has no BLOCK_K"),
        ((LARGE, "h200", [config(64, 64.0, 64)]), InputTypeError, "BLOCK_N must be an integer"),
        ((LARGE, "h200", [config(64, 64, 64, warps=0)]), InputError, "num_warps must be at least 1"),
        ((LARGE, "h200", [(64, 64, 64)]), InputTypeError, "triton.Config or a mapping"),
        ((LARGE, "h200", config(64, 64, 64)), InputTypeError, "list of configs"),
        (((1, 2, 3), "h200", GRID), InputTypeError, "must be a kirigemm.Problem"),
        ((LARGE, "h2000", GRID), InputError, "Did you mean"),
        ((kg.Problem(64, 64, 64, sparse=True), "h200", GRID), UnsupportedError, "dense problems only"),
        ((kg.Problem(64, 64, 64, "e4m3"), "a100", GRID), UnsupportedError, "does not multiply e4m3"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, error, words):
    with pytest.raises(error, match=words):
        kg.triton.rank(*arguments)


def test_a_name_that_means_nothing_is_refused():
    with pytest.raises(InputError, match="Unknown name 'BLOKC_M'"):
        kg.triton.rank(LARGE, "h200", GRID, names={"BLOKC_M": "ROWS"})


def test_perf_model_agrees_with_rank():
    def time_us(given):
        return kg.triton.perf_model(gpu="h200", problem=lambda arguments: LARGE, **given)

    ranked = kg.triton.rank(LARGE, "h200", GRID)
    assert list(map(time_us, ranked)) == sorted(us for us in map(time_us, GRID) if us < math.inf)
    assert time_us(ranked[0]) >= kg.gpu("h200").roofline_us(LARGE)


def test_ranking_needs_no_triton():
    code = f"""
import sys
sys.modules["triton"] = sys.modules["torch"] = None
import kirigemm as kg
assert kg.triton.rank(kg.Problem(8, 8, 8), "mi300x", [{GRID[0]}])
assert isinstance(kg.select(kg.Problem(8, 8, 8), "mi300x").config, kg.TritonConfig)
kg.triton.autotune([{GRID[0]}])
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "UnavailableError: kirigemm.triton.autotune needs Triton" in run.stderr


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "triton.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(example, {})


def test_a_setting_may_have_the_name_of_an_argument():
    fits, too_wide = ({"m": 64, "n": 64, "k": 64, "w": warps} for warps in (4, 64))
    names = {"m": "BLOCK_M", "n": "BLOCK_N", "k": "BLOCK_K", "w": "num_warps"}
    for given in (names, {ours: theirs for theirs, ours in names.items()}):
        assert kg.triton.rank(kg.Problem(64, 64, 64), "h200", [too_wide, fits], names=given) == [fits]


FITS_GFX950 = """
import sys, kirigemm as kg
if sys.argv[2] == "None":
    sys.modules["triton"] = None
sys.path.insert(0, sys.argv[1])
config = {"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 128, "num_warps": 8, "num_stages": 2}
print(bool(kg.triton.rank(kg.Problem(4096, 4096, 4096), "mi355x", [config])))
"""


@pytest.mark.parametrize(("version", "fits"), [("3.7.1", True), ("3.10.0", False), (None, False)])
def test_gfx950s_shared_memory_follows_the_installed_triton(tmp_path, version, fits):
    """From 3.8 on, the compiler gives this config 199,648 bytes of the 163,840 that there are."""
    (tmp_path / "triton.py").write_text(f"__version__ = {version!r}")
    assert FakeGpu(None).python(FITS_GFX950, tmp_path, version).stdout == f"{fits}\n"


def _time_us(config, shape=(4096, 4096, 4096), **fields):
    return kg.select_many([shape], "h100", [kg.TritonConfig(*config)], **fields).latencies_us[0]


@pytest.mark.parametrize(("dtype", "layout"), [("tf32", "tn"), ("tf32", "nn"), ("int8", "nn")])
def test_wgmma_loses_its_lead_on_operands_that_it_must_turn(dtype, layout):
    def lead(layout):
        depth = 128 if dtype == "int8" else 32
        wgmma, mma_sync = (_time_us((rows, 256, depth, 4, 3), dtype=dtype, layout=layout) for rows in (64, 32))
        return mma_sync / wgmma

    assert lead(layout) < 0.7 * lead("nt")


def test_true_fp32_reads_an_unswizzled_tile_slowly_along_k():
    by_layout = {layout: _time_us((64, 64, 32, 4, 3), dtype="fp32", layout=layout) for layout in ("nt", "nn")}
    assert by_layout["nt"] > 2 * by_layout["nn"]


def test_a_ragged_n_scatters_the_loads_of_a_row_major_b_only():
    def slowdown(layout):
        config = (128, 64, 32, 4, 3)  # whose steps take 3.2 times as long on an H100
        return _time_us(config, (4096, 4097, 4096), layout=layout) / _time_us(config, layout=layout)

    assert 4 > slowdown("nn") > 3 > 1.2 > slowdown("nt")
