"""Runs the Hopper kernel's own source on the CPU, by an emulation of its instructions, on the GPU tests' inputs."""

import dataclasses
import os
import random
import shutil

import pytest

import kirigemm as kg
from kirigemm import jit
from kirigemm.kernels.gemm import Groups

torch = pytest.importorskip("torch")

from support import (  # noqa: E402
    experts_cases,
    hopper_cases,
    hopper_grouped,
    hopper_kinds,
    hopper_quantized,
    hopper_workspace,
    quantized_calls,
)
from support.hopper_on_host import EmulatedHopper  # noqa: E402


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    return EmulatedHopper(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def on_the_emulator(card, monkeypatch):
    monkeypatch.setattr(hopper_cases, "DEVICE", "cpu")
    monkeypatch.setattr(jit, "compile_all", lambda *_: 0)
    card.take_calls(monkeypatch)


def one_kernel(configs, index):
    """Keeps two uses of one tile, with few CTAs and stages. Each index has another tile."""

    def tile(config):
        return (config.tile_m, config.tile_n, config.swap, config.warpgroups_k)

    tiles = sorted(set(map(tile, configs)))
    uses = [each for each in configs if tile(each) == tiles[7 * index % len(tiles)] and each.split_k <= 2]
    return [hopper_cases.crowded(each) for each in (uses[0], uses[-1 - index % len(uses)])]


def numbered(cases, *chosen):
    """Chooses some cases, unless KIRIGEMM_EMULATE_ALL is set. All of them take a few minutes."""
    indices = range(len(cases)) if os.environ.get("KIRIGEMM_EMULATE_ALL") else chosen
    return pytest.mark.parametrize(("index", "case"), [(index, cases[index]) for index in indices], ids=str)


@numbered([case for case in hopper_kinds.CASES if case.dtype != "tf32"], 0, 7)
def test_plain_and_sparse_weights(index, case):
    configs = one_kernel(case.configs(136, 272), index)
    assert not hopper_kinds.inexact_configs(case, 24, 144, 304, hopper_cases.OUT_LAYOUTS[index % 3], configs, True)


@numbered(hopper_quantized.CASES, 0, 1, 6, 10, 12)
def test_quantised_weights(index, case):
    configs = one_kernel(case.configs(), index)
    assert not hopper_quantized.inexact_configs(case, 24, 136, 304, hopper_cases.OUT_LAYOUTS[index % 3], configs, True)


@pytest.mark.parametrize("layout", ["rows", "columns"], ids=["by TMA", "by the gather warp"])
def test_the_scales_of_an_x_that_is_a_arrive(layout):
    config = kg.Config(tile_m=64, tile_n=64, swap=False, stages=2, grid=2, multicast="x")
    assert not hopper_quantized.inexact_configs(hopper_quantized.CASES[12], 70, 136, 656, layout, [config])


@pytest.mark.parametrize("multicast", ["xw", "w4", "x4"])
def test_a_cluster_shares_its_loads(multicast):
    config = kg.Config(tile_m=64, tile_n=16, swap=False, stages=3, grid=4, multicast=multicast)
    configs = [config, dataclasses.replace(config, workspace=True, grid=12)]
    assert not hopper_cases.inexact_configs(130, 56, 600, False, torch.bfloat16, "rows", configs)


@pytest.mark.parametrize("k", [8, 24, 48, 56])
def test_a_short_k_leaves_out_the_parts_past_its_end(k):
    case, config = hopper_kinds.Case(layout="nn"), kg.Config(tile_m=128, tile_n=96, swap=False, stages=2, grid=1)
    for m, n in [(200, 136), (56, 40)]:
        assert not hopper_kinds.inexact_configs(case, m, n, k, "rows", [config])


@pytest.mark.parametrize("columns", [24, 80])
def test_the_last_box_of_a_transposed_b_reaches_past_its_tile(columns):
    config = kg.Config(tile_m=64, tile_n=columns, swap=False, stages=2, grid=2, multicast="w")
    assert not hopper_kinds.inexact_configs(hopper_kinds.Case(layout="tn"), 136, 176, 144, "rows", [config])


def test_a_tile_leaves_through_a_stage(card):
    case, ends = hopper_grouped.CASES[0], [150, 150, 170]
    config = kg.Config(tile_m=144, tile_n=256, swap=True, stages=2, grid=2)
    for multicast, groups in (("w", Groups(gathers=True, clears_rest=False)), ("xw", Groups())):
        configs = [dataclasses.replace(config, multicast=multicast)]
        assert not hopper_grouped.inexact_configs(case, 170, 512, 144, ends, configs, groups, card.run_on)


def test_a_lent_stage_is_sent_before_it_is_used_again_when_k_is_short():
    config = kg.Config(tile_m=192, tile_n=176, swap=False, stages=4, grid=1)
    assert not hopper_cases.inexact_configs(192, 1056, 16, False, torch.bfloat16, "rows", [config])


def test_many_tiles_with_a_short_k_pass_through_one_cluster():
    """These tiles leave through a lent stage, and nothing but their own barriers keeps the warps in step."""
    draw = random.Random(0)
    for multicast, grid in 5 * [("none", 1), ("x", 2), ("w", 2)]:
        stages, k, layout = draw.randint(2, 4), draw.choice((16, 16, 80)), draw.choice(("rows", "columns"))
        config = kg.Config(tile_m=192, tile_n=176, swap=False, stages=stages, grid=grid, multicast=multicast)
        assert not hopper_cases.inexact_configs(192, 704, k, False, torch.bfloat16, layout, [config])


@numbered(quantized_calls.PAIRS, 0)
def test_a_drawn_call_with_a_quantised_weight_under_the_models_pick(index, case):
    quantized_calls.Case(index, "cpu", [1, 7, 16, 40, 72, 136], [case]).check()


@numbered(hopper_grouped.CASES, 0, 3, 12)
def test_groups(index, case, card):
    configs, ends = one_kernel(case.configs(), index), [0, 1, 40, 30, -5]
    for config, groups in zip(configs, (Groups(gathers=True, clears_rest=False), Groups()), strict=True):
        assert not hopper_grouped.inexact_configs(case, 50, 384, 144, ends, [config], groups, card.run_on)


@pytest.mark.parametrize(
    ("tile_n", "multicast", "groups"),
    [(128, "x", Groups()), (128, "none", Groups(ends_are_wide=True)), (128, "w", Groups(gathers=True))],
    ids=["scales by TMA", "by the gather warp", "rows too"],
)
def test_groups_whose_x_is_a_start_on_any_row(tile_n, multicast, groups, card):
    config = kg.Config(tile_m=128, tile_n=tile_n, swap=False, stages=2, grid=2, multicast=multicast)
    case, ends = hopper_grouped.CASES[11], [1, 1, 6, 143, 150]
    assert not hopper_grouped.inexact_configs(case, 153, 256, 272, ends, [config], groups, card.run_on)


@numbered(hopper_workspace.CASES, 0)
def test_slices(index, case):
    configs = one_kernel(hopper_workspace.configs_of(case), index)
    for m, n, k, grid in [(5, 40, 1500, 60), (40, 272, 304, 8)]:
        sliced = hopper_workspace.with_grid(configs, grid)
        assert not hopper_kinds.inexact_configs(case, m, n, k, hopper_cases.OUT_LAYOUTS[index % 3], sliced, True)


@numbered(experts_cases.FORMATS, 0)
def test_a_layer_of_experts_under_the_models_picks(index, case):
    experts_cases.check_layer(index, "cpu", formats=(case,))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("release(previous, true);", "", "waits for ever"), ("wgmma_wait<1>();", "wgmma_wait<2>();", "")],
    ids=["a stage is never released", "a stage is released too soon"],
)
def test_the_emulator_notices_a_broken_pipeline(old, new, message, card, monkeypatch, capfd):
    def broken(launch, *rest):
        source = dataclasses.replace(launch.source, text=launch.source.text.replace(old, new))
        return EmulatedHopper.run(card, dataclasses.replace(launch, source=source), *rest)

    monkeypatch.setattr(card, "run", broken)
    config = kg.Config(tile_m=8, tile_n=64, swap=True, stages=2, grid=1)
    with pytest.raises(AssertionError):
        assert not hopper_cases.inexact_configs(8, 192, 1024, False, torch.bfloat16, "rows", [config])
    assert message in capfd.readouterr().err
