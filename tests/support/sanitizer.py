"""Runs a module of this folder under compute-sanitizer, which watches kirigemm's kernels alone."""

import dataclasses
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kirigemm.kernels.hopper import source

# One lane hands a stage back for its warp, after a barrier of the warp. racecheck does not follow that chain, and so
# reports each `cp.async` of x's scales as racing with the other lanes' earlier reads. With every lane arriving, it can
# check all the rest.
_BY_EVERY_LANE = {
    "barrier_arrive_if(releases && condition, empty_barrier(releasing_smem, slot));": (
        "for (u32 cta = 0; cta < p.unit_tiles; ++cta) barrier_arrive_if("
        "condition, empty_barrier(peer_address(pipeline.smem, multicasts(p) ? cta : cluster_rank()), slot));"
    ),
    "CONSUMER_WARPS * p.unit_tiles": "32 * CONSUMER_WARPS * p.unit_tiles",
    "barrier_arrive_times(CONSUMER_WARPS": "barrier_arrive_times(32 * CONSUMER_WARPS",
}


def released_by_every_lane(made):
    text = made.text
    for old, new in _BY_EVERY_LANE.items() if made.entry.startswith("kirigemm_block_scaled") else ():
        assert old in text
        text = text.replace(old, new)
    return dataclasses.replace(made, text=text)


def output_if_clean(tool, module, argument, **environment):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    options = [f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=kirigemm_", "--print-limit=10"]
    runner = ["-m", __name__] if tool == "racecheck" else ["-m"]
    command = [sanitizer, *options, sys.executable, *runner, module.__name__, str(argument)]
    run = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parents[1], env=os.environ | environment
    )
    assert run.returncode == 0, run.stdout[:6000] + run.stderr[-2000:]
    return run.stdout


if __name__ == "__main__":
    assembled, sys.argv = source._assembled, sys.argv[1:]
    source._assembled = lambda *parts: released_by_every_lane(assembled(*parts))
    runpy.run_module(sys.argv[0], run_name="__main__")
