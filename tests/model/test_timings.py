"""The model against times measured on a card, and the files that hold them."""

import dataclasses
import functools
import gzip
import itertools
from pathlib import Path

import pytest

from kirigemm.calibration import fit, samples, score, timings
from kirigemm.errors import FormatError

FOLDER = Path(__file__).parents[2] / "timings"
FITTED = [path.name.removesuffix(".csv.gz") for path in FOLDER.glob("h?00-fit*.csv.gz")]


@functools.cache
def committed(name):
    return timings.read(FOLDER / f"{name}.csv.gz")


def sample(count):
    problems = itertools.islice(committed("h200-fit").times_us.items(), 122, 122 + count)
    return dataclasses.replace(committed("h200-fit"), times_us=dict(problems))


def test_no_weight_of_the_test_was_fitted():
    assert len(FITTED) >= 6
    fitted = {(problem.n, problem.k) for name in FITTED for problem in committed(name).times_us}
    assert not fitted & {(problem.n, problem.k) for problem in committed("h200-test").times_us}


@pytest.mark.parametrize(
    ("group", "count", "mean", "fifth_percentile", "median_error"),
    [
        ("Dense", 120, 0.98, 0.91, 0.06),
        ("2:4", 120, 0.98, 0.93, 0.06),
        ("Other kinds", 52, 0.98, 0.93, 0.06),
        ("Quantised", 56, 0.985, 0.95, 0.11),
        ("Experts", 45, 0.97, 0.89, 0.08),
        ("Experts, skewed", 51, 0.95, 0.81, 0.09),
    ],
)
def test_picks_and_predictions_on_shapes_that_were_not_fitted(group, count, mean, fifth_percentile, median_error):
    measured = committed("h200-test")
    result = score.score(measured, score.timed_gpu(measured), group)
    assert (result.problems, result.untimed_picks) == (count, 0)
    assert result.mean_quality >= mean
    assert result.fifth_percentile_quality >= fifth_percentile
    assert result.median_error <= median_error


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
