"""The model against times measured on a card, and the files that hold them."""

import dataclasses
import functools
import gzip
import itertools
from pathlib import Path

import pytest

from kirigemm.calibration import fit, samples, score, timings
from kirigemm.calibration.routed import menu_of
from kirigemm.errors import FormatError

FOLDER = Path(__file__).parents[2] / "timings"
FITTED = [path.name.removesuffix(".csv.gz") for path in FOLDER.glob("h?00-fit*.csv.gz")]
TESTS = ("h200-test", "h100-test")


@functools.cache
def committed(name):
    return timings.read(FOLDER / f"{name}.csv.gz")


def sample(count):
    problems = itertools.islice(committed("h200-fit").times_us.items(), 122, 122 + count)  # past the benchmark's shapes
    return dataclasses.replace(committed("h200-fit"), times_us=dict(problems))


def test_no_weight_of_the_test_was_fitted():
    assert len(FITTED) >= 8
    fitted = {(problem.n, problem.k) for name in FITTED for problem in committed(name).times_us}
    assert not fitted & {(problem.n, problem.k) for name in TESTS for problem in committed(name).times_us}


@pytest.mark.parametrize(
    ("name", "group", "count", "mean", "fifth_percentile"),
    [
        ("h200-test", "Dense", 150, 0.975, 0.91),
        ("h200-test", "2:4", 150, 0.98, 0.92),
        ("h100-test", "Dense", 196, 0.975, 0.91),
        ("h100-test", "2:4", 196, 0.985, 0.93),
    ],
)
def test_picks_and_predictions_on_shapes_that_were_not_fitted(name, group, count, mean, fifth_percentile):
    gpu, problems = score.timed_gpu(committed(name)), committed(name).times_us
    result = score.score(committed(name), gpu, group)
    assert result.problems == count
    # A sweep lacks only the candidates that joined the menu after it.
    alike = [problem for problem in problems if score.group_of(problem) == group]
    swept = {score.identity(config) for problem in alike for config in problems[problem]}
    picks = (menu_of(problem, gpu).best(problem).config for problem in alike)
    assert result.untimed_picks == sum(score.identity(pick) not in swept for pick in picks)
    assert result.mean_quality >= mean
    assert result.fifth_percentile_quality >= fifth_percentile
    assert result.median_error <= 0.08


@pytest.mark.parametrize("name", TESTS)
def test_picks_and_predictions_in_other_types_layouts_and_batches(name):
    result = score.score(committed(name), score.timed_gpu(committed(name)), "Other kinds")
    assert result.problems >= 45
    assert result.mean_quality >= 0.975
    assert result.median_error <= 0.08


@pytest.mark.parametrize(("group", "mean"), [("Quantised", 0.96), ("Experts", 0.975), ("Experts, skewed", 0.935)])
def test_picks_for_quantised_weights_and_groups(group, mean):
    result = score.score(committed("h200-test"), score.timed_gpu(committed("h200-test")), group)
    assert (result.problems >= 30, result.untimed_picks) == (True, 0)
    assert result.mean_quality >= mean


def test_the_fit_mends_wrong_constants():
    measured, gpu = sample(40), score.timed_gpu(committed("h200-fit"))
    wrong = {**gpu.constants, "clock_share": 0.45, "dram_share": 0.5, "dependent_launch_us": 3.0}
    timed = samples.of_family(measured.times_us, gpu, "hopper")
    assert samples.quality(timed, wrong).median_error > 0.4
    assert samples.quality(timed, fit.fit(fit.Objective(timed), wrong, rounds=8)).median_error < 0.1


def test_a_file_reads_back_as_it_was_written(tmp_path):
    timings.write(sample(3), tmp_path / "sweep.csv.gz")
    assert timings.read(tmp_path / "sweep.csv.gz") == sample(3)
    assert [path.name for path in tmp_path.iterdir()] == ["sweep.csv.gz"]


def edited(old, new):
    return lambda data: gzip.compress(gzip.decompress(data).replace(old, new, 1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "ended before"),
        (gzip.decompress, "Not a gzipped file"),
        (edited(b'"version": 2', b'"version": 3'), "version 3"),
        (edited(b"tile_m", b"tile_q"), "tile_m"),
        (edited(b",none,", b",both,"), "Unknown multicast"),
        (lambda data: gzip.compress(gzip.decompress(data).rpartition(b",")[0] + b",0\n"), "not a positive time"),
    ],
)
def test_a_damaged_file_is_refused(damage, message, tmp_path):
    path = tmp_path / "sweep.csv.gz"
    timings.write(sample(3), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FormatError, match=message):
        timings.read(path)
