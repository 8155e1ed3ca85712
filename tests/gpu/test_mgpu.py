"""libmgpu on a real card."""

import subprocess

import pytest
from support import mgpu, mlir

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "scenario",
    [
        mgpu.bad_calls_are_refused,
        mgpu.early_releases_wait,
        mgpu.every_call_works_on_a_new_thread,
        mgpu.hopper_features_work,
    ],
)
def test_calls_by_hand(scenario):
    scenario()


@pytest.mark.parametrize(("target", "version"), [("ptx", 22), ("cubin", 22), ("ptx", 19)])
@pytest.mark.parametrize("program", [*mlir.PORTABLE_PROGRAMS, "hopper"])
def test_mlir_programs(program, target, version, tmp_path):
    done = subprocess.run([mlir.executable(program, target, tmp_path, version)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_mlir_runner(tmp_path):
    done = subprocess.run(mlir.runner_command("streams", "ptx", tmp_path), capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "0\n", "")
