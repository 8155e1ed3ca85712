import dataclasses
import itertools
import json
import math
import pickle
import random
import subprocess
import sys

import pytest

import kirigemm as kg
from kirigemm import hardware
from kirigemm.calibration import suite
from kirigemm.calibration.score import identity
from kirigemm.errors import InputError, InputTypeError, UnsupportedError
from kirigemm.kernels.hopper.candidates import candidates
from kirigemm.kernels.hopper.spec import spec_of
from kirigemm.model import selection
from kirigemm.problem import MAX_SIZE

H200 = hardware.profile("h200")


def awkward_problems(count):
    """Any sizes from 1 to the limit, most of them small."""
    generator = random.Random(0)
    for _ in range(count):
        sizes = (min(round(2 ** generator.uniform(0, generator.choice((9, 16, 31)))), MAX_SIZE) for _ in "mnk")
        yield kg.Problem(*sizes, sparse=generator.random() < 0.5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["h200", "h100-pcie"])
def test_every_shape_gets_a_finite_choice_that_leads_its_ranking(name):
    extremes = [kg.Problem(*sizes) for sizes in itertools.product((0, 1, 2**18 - 1, MAX_SIZE), repeat=3)]
    for problem in (*extremes, *awkward_problems(400)):
        ranked = kg.rank(problem, name, top=3)
        latencies_us = [choice.latency_us for choice in ranked]
        assert kg.select(problem, name) == ranked[0], problem
        assert latencies_us == sorted(latencies_us), problem
        assert 0 < latencies_us[0] <= latencies_us[-1] < math.inf, problem


@pytest.mark.parametrize("name", ["h100-sxm", "a100", "mi300x"])
def test_passing_over_kernels_by_their_floors_never_changes_the_pick(name):
    problems = [kg.Problem(*shape) for shape in itertools.islice(suite.random_shapes(seed=5), 300)]
    if name == "h100-sxm":
        for drawn in (suite.random_problems, suite.drawn_problems, suite.quantized_problems):
            problems += itertools.islice(drawn(5), 100)
    for problem in problems:
        assert kg.select(problem, name) == kg.rank(problem, name, top=2)[0], problem


@pytest.mark.parametrize(("k", "widest"), [(4096, 2), (4104, 4)])
def test_wide_multicasts_are_offered_only_for_rows_that_straddle_cache_lines(k, widest):
    ranked = kg.rank(kg.Problem(2048, 2048, k), H200, top=None)
    assert max(choice.config.cluster for choice in ranked if choice.config.multicast != "none") == widest


def test_straddled_lines_cost_less_with_a_multicast():
    def slowdown(multicast):
        aligned_us, straddling_us = (
            min(c.latency_us for c in kg.rank(kg.Problem(1024, 2048, k), H200, None) if c.config.multicast == multicast)
            for k in (4096, 4104)
        )
        return straddling_us / aligned_us

    assert slowdown("none") > 1.1 * slowdown("x")


def test_ranking_leaves_out_only_what_is_rejected():
    for problem in awkward_problems(50):
        ranked = {identity(choice.config) for choice in kg.rank(problem, H200, top=None)}
        assert len(ranked) + sum(kg.explain(problem, H200).rejected.values()) == len(candidates(problem.kind)), problem


def test_no_prediction_beats_the_tensor_cores_and_slower_memory_never_helps():
    slower = dataclasses.replace(H200, dram_gb_per_s=2000)
    for shape, sparse in itertools.product(itertools.islice(suite.random_shapes(seed=3), 200), (False, True)):
        problem = kg.Problem(*shape, sparse=sparse)
        peak_flops_per_us = H200.sm_count * 4096 * (1 + sparse) * H200.clock_mhz
        assert problem.flops / peak_flops_per_us < kg.select(problem, H200).latency_us
        assert kg.select(problem, H200).latency_us <= kg.select(problem, slower).latency_us


def test_a_smaller_card_gets_grids_and_clusters_that_fit():
    small = dataclasses.replace(H200, sm_count=16, cluster_capacity=(16, 8, 4, 4, 2, 2, 2, 2, *[0] * 8))
    for problem in awkward_problems(100):
        config = kg.select(problem, small, family="hopper").config
        assert config.cluster <= 8
        assert config.grid <= 16 * config.ctas_per_sm * (2 if config.split_k == 2 else 1)


@pytest.mark.parametrize(
    ("shape", "bound"),
    [
        ((16, 8192, 28672), "DRAM"),
        ((8192, 8192, 8192), "power"),
        ((64, 64, 64), "launch"),
        ((1024, 2304, 2048), "tensor cores"),
    ],
)
def test_the_bound_is_named(shape, bound):
    assert kg.select(kg.Problem(*shape), "h200").bound == bound


def test_each_choice_states_its_evidence():
    problem = kg.Problem(16, 4096, 4096)
    assert [kg.select(problem, name).evidence for name in ("H200", "h100", "h100-pcie")] == [
        "calibrated",
        "calibrated",
        "datasheet",
    ]


@pytest.mark.parametrize("sparse", [False, True])
def test_an_explanation_accounts_for_the_time_and_for_every_candidate(sparse):
    problem = kg.Problem(200, 6144, 4096, sparse=sparse)
    explanation, ranked = kg.explain(problem, "h200"), kg.rank(problem, "h200", top=None)
    assert [explanation.choice, *explanation.runners_up] == ranked[:5]
    assert sum(explanation.in_turn_us.values()) == pytest.approx(ranked[0].latency_us)
    assert max(explanation.side_by_side_us.values()) <= explanation.in_turn_us["main loop"]
    assert len(ranked) + sum(explanation.rejected.values()) == len(candidates(problem.kind))
    text = str(explanation)
    assert all(name in text for name in (*explanation.side_by_side_us, *explanation.rejected, str(ranked[1].config)))
    assert ("as fast as dense" in text) == sparse
    assert json.loads(json.dumps(explanation.to_dict())) == explanation.to_dict()


def test_2_4_gains_about_what_its_bytes_save_when_dram_is_the_limit():
    assert 1.6 < kg.explain(kg.Problem(1, 8192, 28672, sparse=True), "h200").gain_over_dense < 16 / 9


def test_problems_and_choices_survive_pickling():
    problem = kg.Problem(16, 4096, 4096, "fp16", sparse=True)
    choice = kg.select(problem, "h200")
    problem_again, choice_again = pickle.loads(pickle.dumps((problem, choice)))
    assert kg.select(problem_again, "h200") == choice_again == choice


def test_remembered_choices_are_bounded(monkeypatch):
    monkeypatch.setattr(selection, "_MAX_REMEMBERED", 10)
    for m in range(30_000, 30_050):
        kg.select(kg.Problem(m, 64, 64), "h200")
    assert 0 < len(selection._remembered) <= 10


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kg.select(kg.Problem(1, 1, 1), "h100-smx"), InputError, "Did you mean .*'h100-sxm'"),
        (lambda: kg.select(kg.Problem(1, 1, 1), "../hardware/h200"), InputError, "Cannot read the GPU profile"),
        (lambda: kg.select(kg.Problem(1, 1, 1), ["h200"]), InputTypeError, "named by a string"),
        (lambda: kg.select((1, 1, 1), "h200"), InputTypeError, "must be a kirigemm.Problem"),
        (lambda: kg.rank(kg.Problem(1, 1, 1), "h200", top=0), InputError, "at least 1"),
        (lambda: kg.rank(kg.Problem(1, 1, 1), "h200", top=2.0), InputTypeError, "integer or None"),
        (lambda: kg.Problem(-1, 1, 1), InputError, "m must not be negative"),
        (lambda: kg.Problem(1, 1, 2**40), UnsupportedError, "past the limit"),
        (lambda: kg.Problem(1, 1.5, 1), InputTypeError, "n must be an integer"),
        (lambda: kg.Problem(1, 1, 1, "fp12"), UnsupportedError, "These are: bf16"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_another_process_chooses_the_same_with_numpy_alone():
    program = """
import sys, kirigemm as kg
print(kg.rank(kg.Problem(333, 3584, 18944), "h200", top=None))
assert not {"torch", "kirigemm._native", "kirigemm.jit", "ml_dtypes"} & set(sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str(kg.rank(kg.Problem(333, 3584, 18944), "h200", top=None))


def test_with_no_name_the_card_present_is_asked(fake_gpu):
    program = """
import kirigemm as kg
from kirigemm.hardware import present
from kirigemm.model import selection
from kirigemm import runtime
gpu, problem = present.present_gpu(0), kg.Problem(16, 4096, 4096)
assert (gpu.name, gpu.sm_count, gpu.cluster_capacity[3]) == ("h200", 132, runtime.cluster_capacity(0, 4))
assert kg.select(problem) == kg.select(problem, gpu)
print(kg.select(problem).evidence)
"""
    assert fake_gpu.python(program).stdout.strip() == "calibrated"


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_an_aligned_transposed_operand_is_never_padded(layout):
    for m, n, k in [(64, 6144, 4096), (128, 10240, 8192), (192, 4096, 14336), (448, 1024, 1024)]:
        problem = kg.Problem(m, n, k, layout=layout)
        formats = (spec_of(choice.config, problem.kind).format for choice in kg.rank(problem, "h200", top=None))
        assert {each.loaded_columns - each.tile.columns for each in formats} == {0}
