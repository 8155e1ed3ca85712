"""The formula's terms for tiled kernels, and its answers beside measured times."""

import collections
import functools
import itertools
import types
from pathlib import Path

import pytest
from support.workload_files import public

import kirigemm as kg
from kirigemm.calibration import public_timings, samples, triton_cases
from kirigemm.errors import FormatError
from kirigemm.kernels.tiled import Tiled
from kirigemm.model.menu import Menu
from kirigemm.model.pricing import OperandTypes, Shape

FOLDER = Path(__file__).parents[2] / "timings"
KERNEL = Tiled(128, 128, 64, warps=4, stages=3, smem_bytes=65536, registers=200, group_m=8)


@functools.cache
def committed(part):
    return samples.of_triton_sweep(FOLDER / f"h200-triton-{part}.csv.gz")


def test_triton_configs_are_ranked_well_on_shapes_that_were_not_fitted():
    fitted, tested = (
        {(sample.problem.n, sample.problem.k) for sample in timed}
        for timed in (committed("fit") + committed("mma-sync"), committed("test"))
    )
    assert len(tested) >= 100
    assert not fitted & tested
    quality = samples.quality(committed("test"))
    assert quality.mean >= 0.97
    assert quality.fifth_percentile >= 0.85
    assert quality.best_of_five >= 0.995
    assert quality.median_error <= 0.085


def test_no_weight_of_the_triton_test_was_fitted():
    def weights(part):
        paths = FOLDER.glob(f"*-triton-kinds-{part}*.csv.gz")
        return {(each.problem.n, each.problem.k) for path in paths for each in samples.of_triton_sweep(path)}

    fitted, tested = weights("fit"), weights("test")
    assert fitted
    assert tested
    assert not fitted & tested


@pytest.mark.parametrize(("part", "worst_kind"), [("fit", 0.94), ("test", 0.89)])
def test_triton_configs_are_ranked_well_in_other_types_layouts_and_sizes(part, worst_kind):
    by_case = collections.defaultdict(list)
    for path in FOLDER.glob(f"*-triton-kinds-{part}*.csv.gz"):
        for sample in samples.of_triton_sweep(path):
            by_case[triton_cases.Case.of(sample.problem)].append(sample)
    assert set(by_case) == set(triton_cases.CASES)
    assert min(samples.quality(each).mean for each in by_case.values()) >= worst_kind
    quality = samples.quality(itertools.chain(*by_case.values()))
    assert quality.mean >= 0.975
    assert quality.best_of_five >= 0.995


@pytest.mark.parametrize("case", triton_cases.CASES[::4], ids=str)
def test_a_seed_draws_held_out_shapes_and_half_of_the_configs(case):
    (fitted, first), (same, second) = (triton_cases.configs(case, seed) for seed in (1, 2))
    assert fitted == same
    assert first != second
    assert (len(set(first)), len(set(first) - set(fitted))) == (26, 13)

    def weights(*arguments):
        return {(each.n, each.k) for each in itertools.islice(triton_cases.problems(case, *arguments), 18)}

    assert weights(1) != weights(2)
    assert not weights(1) & (weights(None) | weights(1, weights(1)))


@pytest.mark.parametrize("name", ["a100", "l40s", "h100-sxm", "mi300x", "mi355x", "b200", "h200"])
def test_predictions_are_near_public_timings_that_were_not_fitted(name):
    fitted, held_out = public_timings.read(public("timings"), name)
    assert not {(each.n, each.k) for each, _ in fitted} & {(each.n, each.k) for each, _ in held_out}
    errors = public_timings.errors(kg.gpu(name), name, held_out)
    assert errors.library <= min(0.15, errors.roofline)
    assert kg.gpu(name).evidence == (
        "calibrated" if name in ("h100-sxm", "h200") else "datasheet"
    )  # on our own timings


def test_a_public_cards_constants_are_those_that_the_fit_gives():
    level = public_timings.fitted_level(kg.gpu("l40s"), public_timings.read(public("timings"), "l40s")[0][::2])
    assert level["dram_share"] == pytest.approx(kg.gpu("l40s").constants["dram_share"], rel=0.05)
    assert "public timings" in str(kg.explain(kg.Problem(8, 8, 8), "l40s"))


def test_a_missing_public_table_is_named(tmp_path):
    with pytest.raises(FormatError, match="vendor-library-bf16"):
        public_timings.read(tmp_path, "a100")


def menu(gpu, kind, changes):
    kernels = enumerate(KERNEL._replace(**each) for each in changes)
    return Menu.of_tiled(kg.gpu(gpu), kind, OperandTypes.of(kind, kg.gpu(gpu)), kernels)


def prices(gpu, shape=(8192, 8192, 8192), fields=None, **changes):
    one = menu(gpu, kg.Problem(*shape, **fields or {}).kind, [changes])
    return types.SimpleNamespace(**one.native.details(*Shape(*shape), 0))


@pytest.mark.parametrize(
    ("gpu", "shape", "worse"),
    [
        ("a100", (4096, 4096, 4096), {"registers": 330}),
        ("a100", (128, 1024, 8192), {"stages": 1}),
        ("a100", (128, 1024, 8192), {"warps": 1, "registers": 255}),
        ("a100", (4096, 4096, 4096), {"x_load_bytes": 2, "w_load_bytes": 2}),
        ("h200", (1, 16384, 4096), {"repeats_rows": True}),
        ("h200", (128, 1024, 8192), {"uncached_instructions": 2100}),
        ("h200", (4096, 4096, 4096), {"scattered_lines": 4096}),
        ("a100", (4096, 4096, 64), {"split_k": 4}),
        ("a100", (4096, 4096, 4096), {"max_ctas": 50}),
        ("l40s", (8192, 32768, 8192), {"group_m": 1}),
        ("mi300x", (4096, 4096, 4096), {"instruction": (16, 16, 256)}),
    ],
)
def test_each_weakness_of_a_kernel_costs_time(gpu, shape, worse):
    assert prices(gpu, shape, **worse).latency_us > 1.15 * prices(gpu, shape).latency_us


def test_scattered_loads_are_slower_once_shared_memory_leaves_l1_too_small_for_their_lines():
    loads = {"scattered_lines": 4096, "revisited_bytes": 32768, "max_ctas_per_sm": 1}
    roomy, tight = (prices("h200", smem_bytes=1024 * kib, **loads).smem_us for kib in (64, 224))
    assert tight > 1.3 * roomy


def test_a_second_round_trip_in_each_step_costs_time():
    once, twice = (prices("h200", (128, 1024, 8192), stages=1, late_loads=trips).latency_us for trips in (1, 2))
    assert twice > 1.15 * once


def test_a_split_of_k_fills_an_idle_card():
    shape = (128, 1024, 32768)
    assert prices("a100", shape, split_k=8).latency_us < prices("a100", shape).latency_us / 4


def test_one_more_tile_than_the_card_holds_takes_a_second_wave():
    full, over = (prices("a100", (128, 128 * tiles, 8192), max_ctas_per_sm=1) for tiles in (108, 109))
    assert (full.waves, over.waves) == (1, 2)
    assert over.latency_us > 1.4 * full.latency_us


def test_chiplets_that_get_neighbouring_tiles_hit_more_often():
    dealt, ordered = prices("mi300x"), prices("mi300x", chiplet_order=True)
    assert dealt.l2_hit + 0.2 < ordered.l2_hit < prices(kg.gpu("mi300x", chiplets=1)).l2_hit < 1
    assert 0 < ordered.llc_hit < dealt.llc_hit < 1
    assert ordered.llc_us < dealt.llc_us


def test_weights_that_are_read_once_never_hit():
    once = prices("mi300x", (1, 128, 65536))
    assert (once.l2_hit, once.llc_hit) == (pytest.approx(0, abs=1e-6), 0)


def test_block_scales_cost_bytes_and_unless_the_tensor_cores_apply_them_arithmetic():
    for gpu, dtype, block, in_hardware in (("mi355x", "fp4", 32, True), ("mi300x", "e4m3fnuz", 128, False)):
        plain, scaled = (prices(gpu, fields={"dtype": dtype, "scale_block": each}) for each in (0, block))
        assert scaled.dram_us > plain.dram_us
        assert (scaled.instruction_us < 1.05 * plain.instruction_us) == in_hardware


def test_rows_that_do_not_start_on_cache_lines_load_more_of_them():
    assert prices("a100", (4096, 4096, 4088)).l2_us > 1.5 * prices("a100", (4096, 4096, 4096)).l2_us


def test_what_cannot_launch_is_rejected_with_its_reason():
    changes = ({"smem_bytes": 65537}, {}, {"warps": 32}, {"multiplier": "warpgroup"})
    found = menu("mi300x", kg.Problem(1, 1, 1).kind, changes)
    assert found.entries == [1]
    assert all(word in " ".join(found.refusals) for word in ("memory", "threads", "instruction"))
