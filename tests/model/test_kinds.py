"""Selection for quantised weights, groups and epilogues."""

import pickle

import numpy as np
import pytest
from support.command import kirigemm

import kirigemm as kg
from kirigemm.kernels import hopper
from kirigemm.kernels.epilogue import Fusion
from kirigemm.kernels.gemm import packed
from kirigemm.kernels.hopper import fitted
from kirigemm.model import selection
from kirigemm.model.library import library_choice
from kirigemm.problem import Limits

INT4 = {"w_dtype": "int4", "scale_block": 128}


def test_off_hopper_a_quantised_weight_is_expanded_and_the_explanation_says_so():
    problem = kg.Problem(16, 4096, 4096, **INT4)
    explanation, dense = kg.explain(problem, "a100"), kg.select(kg.Problem(16, 4096, 4096), "a100")
    assert (explanation.choice.expands, explanation.choice.config) == (True, dense.config)
    assert explanation.choice.latency_us == pytest.approx(dense.latency_us + explanation.in_turn_us["expansion"])
    assert "expanded" in str(explanation)


def test_on_hopper_the_faster_route_is_taken_unless_bits_must_not_depend_on_m():
    fields = {"w_dtype": "int8", "scale_block": 32, "zero_points": True}
    problems = [kg.Problem(m, 8192, 8192, **fields) for m in (1, 65536)]
    assert [kg.select(problem, "h200").expands for problem in problems] == [False, True]
    assert not any(kg.select(problem, "h200", sm_budget=100).expands for problem in problems)
    assert list(kg.select_many(problems, "h200").configs) == [kg.select(each, "h200").config for each in problems]
    invariant = kg.rank(problems[1], "h200", top=None, batch_invariant=True)
    assert {(choice.expands, choice.config.split_k, choice.config.warpgroups_k) for choice in invariant} == {(0, 1, 1)}


@pytest.mark.parametrize("name", ["a100", "h200", "b200", "mi300x"])
def test_a_library_pays_for_a_narrow_weights_bytes_at_the_rate_of_x(name):
    def gain(m):
        wide, narrow = (library_choice(kg.Problem(m, 16384, 16384, **each), kg.gpu(name)) for each in ({}, INT4))
        return wide.latency_us / narrow.latency_us

    assert gain(1) > 2
    assert 0.95 < gain(16384) < 1.3


@pytest.mark.parametrize("name", ["h200", "mi300x"])
def test_groups_cost_the_weights_that_get_rows(name):
    def time_us(m, **fields):
        return kg.select(kg.Problem(m, 4096, 4096, **fields), name).latency_us

    assert time_us(1, groups=128) == pytest.approx(time_us(1), rel=0.4)
    assert time_us(8, groups=128) == pytest.approx(time_us(1, batch=8), rel=0.3)
    assert time_us(128, groups=128) < 0.75 * time_us(1, batch=128)
    assert 1 < time_us(2**17, groups=128) / time_us(2**10, batch=128) < 1.4  # groups end on partial tiles
    many = kg.select_many(np.array([(m, 4096, 4096) for m in (0, 8, 999)]), name, groups=128)
    assert list(many.latencies_us) == [time_us(m, groups=128) for m in (0, 8, 999)]


def test_passing_over_the_expansion_by_its_floors_never_changes_the_route():
    fields = {"w_dtype": "int8", "scale_block": 32, "zero_points": True}
    problems = [kg.Problem(round(1.15**power), 8192, 8192, **fields) for power in range(80)]
    picks = [kg.select(problem, "h200") for problem in problems]
    assert picks == [kg.rank(problem, "h200", top=2)[0] for problem in problems]
    assert {pick.expands for pick in picks} == {False, True}


def test_a_tile_as_tall_as_the_mean_group_pays_for_the_groups_that_chance_makes_taller():
    assert kg.select(kg.Problem(8 * 256, 4096, 14336, groups=8, **INT4), "h200").config.tile_m not in (128, 256)


def test_a_pick_for_an_epilogue_fits_beside_its_tables():
    kind, fusion = kg.Problem(1, 1, 1).kind, Fusion(True, True, kg.Problem(1, 1, 1).kind.out)
    problems = [kg.Problem(m, 8192, 8192) for m in (16, 100, 8192)]
    plain, fused = (selection.selector_for(kind, kg.gpu("h200"), None, Limits(), each) for each in (Fusion(), fusion))
    assert any(fitted(c.config, kind, fusion) != c.config for each in problems for c in plain.ranked(each))
    assert all(fitted(c.config, kind, fusion) == c.config for each in problems for c in fused.ranked(each))


@pytest.mark.parametrize(("shape", "gain"), [((8, 32, 2**22), 4), ((128, 128, 2**18), 1.1), ((1536, 3072, 2**15), 1)])
def test_the_workspace_is_offered_where_a_wave_would_be_short(shape, gain):
    problem, gpu = kg.Problem(*shape), kg.gpu("h200")
    offered = selection.selector_for(problem.kind, gpu, None, Limits())
    sliced = next(choice for choice in offered.ranked(problem) if choice.config.workspace)
    assert offered.best(problem) == offered.ranked(problem, 2)[0]
    assert not any(choice.config.workspace for choice in kg.rank(problem, gpu, top=None, sm_budget=100))
    alike = (each for each in offered.ranked(problem) if each.config.tile_m == sliced.config.tile_m)
    whole = min(each.latency_us for each in alike if not each.config.workspace)
    assert whole > gain * sliced.latency_us
    assert hopper.launch(packed(problem), sliced.config, gpu).launches[0].grid[0] == sliced.config.grid


def test_a_choice_that_was_pickled_with_four_fields_opens():
    choice = kg.select(kg.Problem(1, 64, 64), "a100")
    old = type(choice).__new__(type(choice))
    old.__setstate__([choice.config, choice.latency_us, choice.bound, choice.evidence])
    assert old == choice == pickle.loads(pickle.dumps(choice))


def test_the_commands_take_scales_and_groups():
    words = "64 512 512 --gpu a100 --w-dtype int4 --scale-block 64 --scale-dtype fp16 --zero-points --groups 8 --json"
    problem = kg.Problem(64, 512, 512, w_dtype="int4", scale_block=64, scale_dtype="fp16", zero_points=True, groups=8)
    assert kirigemm("explain", *words.split()).json()["problem"] == problem.to_dict()
    assert kirigemm("select", *words.split()).json()["latency_us"] == kg.select(problem, "a100").latency_us
