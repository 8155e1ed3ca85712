"""The Triton family's menu and launches, and what the real compiler makes of them."""

import dataclasses
import itertools

import pytest
from support.fake_gpu import FakeGpu

import kirigemm as kg
from kirigemm import dtypes, hardware, jit
from kirigemm.activation import Activation
from kirigemm.errors import InputError, UnsupportedError
from kirigemm.jit.triton import completed
from kirigemm.kernels import triton
from kirigemm.kernels.gemm import Epilogue, View, packed
from kirigemm.kernels.triton import menu
from kirigemm.kernels.triton.arguments import MAX_WORKSPACE_BYTES
from kirigemm.problem import Limits

MI300X = kg.gpu("mi300x")
_AMDGPU = (224).to_bytes(2, "little")  # an ELF file's machine


@pytest.fixture(autouse=True)
def _caches(tmp_path, monkeypatch):
    monkeypatch.setenv("KIRIGEMM_CACHE_DIR", str(tmp_path / "kirigemm"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


@pytest.mark.parametrize("name", [name for name in hardware.profile_names() if kg.gpu(name).vendor == "amd"])
def test_the_pick_is_legal_and_keeps_to_its_limits(name):
    gpu = kg.gpu(name)
    for dtype, shape in itertools.product(("bf16", "fp32", "int8"), ((1, 512, 7168), (8192, 8192, 8192))):
        problem = kg.Problem(*shape, dtype)
        assert triton.launch(packed(problem), kg.select(problem, gpu).config, gpu).launches
    limited = kg.select(problem, gpu, sm_budget=7, batch_invariant=True).config
    assert [launch.grid for launch in triton.launch(packed(problem), limited, gpu).launches] == [(7, 1, 1)]
    invariant = triton.candidates(problem.kind, gpu, Limits(batch_invariant=True))
    assert len({(each.block_k, each.split_k, each.instruction) for each in invariant.values()}) == 1


def test_a_kernel_serves_every_m():
    config = kg.TritonConfig(32, 32, 64)
    launches = (triton.launch(packed(kg.Problem(m, 512, 512)), config, MI300X).launches[0] for m in (1, 7, 64, 9000))
    assert len({launch.source for launch in launches}) == 1


def test_a_split_is_cut_down_to_the_steps_and_the_workspace():
    def workspace_bytes(*shape):
        return triton.launch(
            packed(kg.Problem(*shape)), kg.TritonConfig(64, 64, 64, split_k=16), MI300X
        ).workspace_bytes

    assert [workspace_bytes(8, 8, k) // (4 * 8 * 8) for k in (64, 130, 4096)] == [0, 3, 16]
    assert workspace_bytes(4096, 4096, 4096) == MAX_WORKSPACE_BYTES
    assert workspace_bytes(16384, 16384, 4096) == 0


def test_strides_widen_where_an_operand_passes_two_gibibytes():
    for m, stride_type in ((2**20 - 1, "i32"), (2**20 + 1, "i64")):
        (launch,) = triton.launch(packed(kg.Problem(m, 16, 1024)), kg.TritonConfig(64, 16, 64), MI300X).launches
        x, w = launch.source.arguments[:2]
        assert (x.row_stride.type, x.address.near, w.row_stride.type) == (stride_type, stride_type == "i32", "i32")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ((256, 256, 128, 8), "needs 131,072 bytes of shared memory"),
        ((64, 64, 64, 32), "at most 16 warps"),
        ((8, 64, 64), "from 16 to 1,024"),
        ((48, 64, 64), "block_m must be a power of two"),
        ((64, 64, 64, 4, 0), "num_stages must be from 1"),
        ((64, 64, "64"), "block_k must be an integer"),
    ],
)
def test_a_config_that_cannot_run_is_refused(fields, words):
    with pytest.raises(InputError, match=words):
        triton.launch(packed(kg.Problem(64, 64, 64)), kg.TritonConfig(*fields), MI300X)


def test_a_kind_that_it_does_not_run_is_refused():
    for gpu, kind, words in (
        ("mi300x", {"sparse": True}, "dense matrices only"),
        ("mi300x", {"dtype": "fp64"}, "does not multiply fp64"),
        ("mi210", {"dtype": "e4m3"}, "does not multiply e4m3"),
        ("h200", {"dtype": "e4m3fnuz"}, "Triton has no e4m3fnuz"),
    ):
        with pytest.raises(UnsupportedError, match=words):
            kg.select(kg.Problem(64, 64, 64, **kind), gpu, family="triton")


@pytest.mark.parametrize(("arch", "narrow"), [("gfx90a", "int8"), ("gfx942", "e4m3fnuz"), ("gfx950", "e4m3")])
def test_it_compiles_for_amd_cards(arch, narrow):
    pytest.importorskip("triton")
    gpu, large = kg.gpu(arch), kg.Problem(2048, 2048, 2048)
    fused = Epilogue(True, bias=View(dtypes.FP16, (0, 1)), c=View(dtypes.E4M3, (64, 1)), activation=Activation("gelu"))
    for gemm, config in (
        (packed(large), kg.select(large, gpu).config),
        (packed(kg.Problem(16, 64, 4096, narrow), fused), kg.TritonConfig(16, 64, 128, split_k=4)),
    ):
        launches = triton.launch(gemm, config, gpu).launches
        codes = [jit.cubin(launch.source, arch) for launch in launches]
        assert all(
            code[18:20] == _AMDGPU and jit.is_cached(launch.source, arch)
            for code, launch in zip(codes, launches, strict=True)
        )
        assert completed(launches[0], codes[0]).smem_bytes == menu.described(config, gemm.problem.kind, gpu).smem_bytes


def test_small_tiles_stand_in_for_a_kernel_that_outgrows_shared_memory():
    pytest.importorskip("triton")
    (launch,) = triton.launch(packed(kg.Problem(512, 512, 512)), kg.TritonConfig(128, 32, 32), MI300X).launches
    limit_bytes, fallback = launch.source.fallback
    tight = dataclasses.replace(launch.source, fallback=(8192, fallback))
    assert limit_bytes == MI300X.smem_per_cta_bytes
    assert completed(launch, jit.cubin(tight, "gfx942")).smem_bytes == 64 * 32 * 2


def _multiply_on_hip():
    import torch
    from support import pretend_device

    pretend_device.tensors_on(0)
    a, b = torch.empty(16, 8192, dtype=torch.bfloat16), torch.empty(8192, 64, dtype=torch.bfloat16)
    assert kg.select(kg.Problem(16, 64, 8192, layout="nn")).config.split_k > 1
    kg.matmul(a, b)
    kg.matmul(a, b, config=kg.TritonConfig(16, 32, 64, num_warps=2))


def test_a_product_on_an_amd_card_reaches_hip():
    pytest.importorskip("triton")
    *picked, forced = FakeGpu("hip").python(_multiply_on_hip).launches
    assert [launch["kernel"] for launch in picked] == ["product", "reduce"]
    assert (forced["grid"], forced["block"], forced["smem_bytes"]) == ([2, 1, 1], [128, 1, 1], (16 + 32) * 64 * 2)
