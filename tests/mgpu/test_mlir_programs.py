"""Programs that MLIR compiled, linked to libmgpu and run over the fake drivers. Each checks its own result."""

import glob

import pytest
from support import mlir
from support.fake_gpu import FakeGpu


def gpu_for(target, **options):
    return FakeGpu("hip" if target == "gfx942" else "cuda", **options)


@pytest.fixture(scope="module")
def streams(tmp_path_factory):
    return {target: mlir.executable("streams", target, tmp_path_factory.mktemp(target)) for target in ("ptx", "gfx942")}


@pytest.mark.parametrize(
    ("target", "version"), [("ptx", 22), ("cubin", 22), ("gfx942", 22), ("ptx", 19), ("gfx942", 19)]
)
@pytest.mark.parametrize("program", mlir.PORTABLE_PROGRAMS)
def test_programs_get_their_results(program, target, version, tmp_path):
    run = gpu_for(target).run(mlir.executable(program, target, tmp_path, version))
    assert run.launches
    assert run.stderr == ""
    assert [call for call in run.log if call["result"] != 0] == []


@pytest.mark.parametrize("version", [19, 22])
def test_clusters_and_tensor_maps(fake_gpu, version, tmp_path):
    run = fake_gpu.run(mlir.executable("hopper", "ptx", tmp_path, version))
    (encoded,) = run.calls("cuTensorMapEncodeTiled")
    assert (encoded["sizes"], encoded["strides_bytes"], encoded["box"]) == ([32, 16], [128], [32, 4])
    assert [(launch["grid"], launch["cluster"]) for launch in run.launches] == [([4, 1, 1], [2, 1, 1])]


@pytest.mark.parametrize("target", ["ptx", "gfx942"])
def test_mlir_runner(target, tmp_path):
    run = gpu_for(target).run(*mlir.runner_command("streams", target, tmp_path))
    assert (run.stdout, run.stderr, len(run.launches)) == ("0\n", "", 3)


@pytest.mark.parametrize(("target", "version"), [("ptx", 19), ("ptx", 22), ("cubin", 19)])
def test_repeated_launches_repeat_no_set_up(fake_gpu, target, version, tmp_path):
    run = fake_gpu.run(mlir.executable("streams", target, tmp_path, version))
    assert len(run.launches) == 3
    once = ("cuModuleLoadDataEx", "cuModuleGetFunction", "cuFuncSetAttribute")
    assert [len(run.calls(name)) for name in once] == [1, 1, 1]
    assert len(run.calls("cuStreamCreate")) == 3  # two that the program leaks, and one that is used again and again


@pytest.mark.parametrize("target", ["ptx", "gfx942"])
def test_any_failing_driver_call_ends_the_program_with_its_name(streams, target):
    # These give back a handle or a context, and no result depends on them.
    harmless = {"cuCtxPopCurrent_v2", "cuEventDestroy_v2", "hipEventDestroy"}
    symbols = {call["call"] for call in gpu_for(target).run(streams[target]).log} - harmless
    assert len(symbols) > 20
    for symbol in sorted(symbols):
        run = gpu_for(target, fail=(symbol, 700)).run(streams[target], check=False)
        assert run.returncode == 1, symbol
        assert run.stderr.startswith("libmgpu: mgpu")
        assert (
            f"{symbol} failed with {'hipErrorIllegalAddress' if target == 'gfx942' else 'CUDA_ERROR_ILL'}" in run.stderr
        )


def test_a_program_for_the_other_vendor_is_told_so(streams):
    assert "the image is for AMD GPUs, but the back end is cuda" in FakeGpu().run(streams["gfx942"], check=False).stderr


def test_the_real_hip_runtime_has_our_symbols_and_no_device(streams):
    real = glob.glob("/usr/lib/*/libamdhip64.so.*")
    if not real or glob.glob("/dev/kfd"):
        pytest.skip("needs Debian's libamdhip64, on a machine without an AMD card")
    run = FakeGpu(None).run(streams["gfx942"], env={"KIRIGEMM_HIP_LIBRARY": "", "KIRIGEMM_BACKEND": "hip"}, check=False)
    assert run.returncode == 1
    assert run.stderr.endswith("No GPU is available. AMD's HIP runtime (libamdhip64.so) reports no device.\n")
