"""Refits the built-in constants with no GPU, and prints them: `python -m kirigemm.calibration.refit --help`."""

import dataclasses
from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated

import tomli_w
import typer

from kirigemm import hardware
from kirigemm.calibration import fit, public_timings, samples, score
from kirigemm.calibration.microbenchmarks import MEASURED
from kirigemm.hardware.constants import DEFAULTS

_PRIOR_WEIGHT = 0.2  # thousands of problems would swamp less, and other cards borrow these constants
# A sweep has few long products, and would trade these against other terms.
_OF_POWER = ("pj_per_flop", "l2_pj_per_byte", "throttle_onset_us", "droop_cost")

app = typer.Typer(add_completion=False, help="Refit the model's constants, and print them.")


@app.command()
def sweeps(
    paths: Annotated[list[Path], typer.Argument(help="Files of either sweep, from any cards.", exists=True)],
    rounds: Annotated[int, typer.Option(help="The most steps of the fit.", min=1)] = 25,
    only: Annotated[list[str] | None, typer.Option(help="Fit only the constants that match, as 'warp*'.")] = None,
) -> None:
    """Fit one set of constants to all the files, starting from those of the first file's card.

    A file counts as many times as it is named.
    """
    by_path = {path: _samples(path) for path in dict.fromkeys(paths)}
    timed = [sample for path in paths for sample in by_path[path]]
    present = timed[0].menu.gpu.constants
    names = [name for name in present if any(fnmatch(name, each) for each in only or ["*"])]
    start = {name: present[name] for name in names if only or name not in (*_OF_POWER, *MEASURED)}
    constants = fit.fit(fit.Objective(timed), start, rounds, _PRIOR_WEIGHT)
    for path, each in by_path.items():
        print(f"# {path.name}: {len(each)} problems, {samples.quality(each, constants)}")
    _print(constants)


@app.command()
def public(folder: Annotated[Path, typer.Argument(help="Where the public tables are.")]) -> None:
    """Fit each card's level to half of its table, from the default constants, and score the other halves."""
    levels = {}
    for name, table in public_timings.TABLES.items():
        (fitted, held_out), gpu = public_timings.read(folder, name), hardware.profile(table.card)
        if name in public_timings.FITTED:
            levels[name] = public_timings.fitted_level(gpu, fitted)
            _print(levels[name])
        if table.card in levels:
            gpu = dataclasses.replace(gpu, constants=DEFAULTS | levels[table.card])
        errors = public_timings.errors(gpu, name, held_out)._asdict().items()
        print(
            f"# {name}: {len(held_out)} shapes held out", *(f"{what} {error:.1%}" for what, error in errors), sep=", "
        )


def _samples(path: Path) -> list[samples.Sample]:
    if "triton" in path.name:
        return samples.of_triton_sweep(path)
    measured = score.read_or_exit(path)
    return samples.of_family(measured.times_us, score.timed_gpu(measured), "hopper")


def _print(constants: Mapping[str, float]) -> None:
    print("", tomli_w.dumps({"constants": constants}), sep="\n", end="")


if __name__ == "__main__":
    app()
