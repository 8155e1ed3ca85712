"""Prune, check, compress and expand on a GPU, against NumPy."""

import contextlib

import numpy as np
import pytest
from support.sparse_cases import BF16, FP16, bits, matrix
from support.sparse_kernel_checks import KernelChecks, Runner, assert_same_compress, assert_same_prune, fetched

from kirigemm import sparse
from kirigemm.errors import InputError, InputTypeError, UnavailableError, UnsupportedError
from kirigemm.runtime.arrays import describe

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.fixture
def kernels():
    return Runner(describe(torch.empty(1, device="cuda")).from_numpy, contextlib.nullcontext)


class TestOnTheGpu(KernelChecks):
    pass


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_enough_tiles_to_meet_the_rare_ones(kernels, dtype):
    assert_same_prune(kernels, matrix("normal", (1024, 2048), dtype), "tile")


def test_cupy_on_its_own_stream():
    cupy = pytest.importorskip("cupy")
    w = matrix("normal", (70, 300), FP16)
    with cupy.cuda.Stream(non_blocking=True):
        kernels = Runner(cupy.asarray, contextlib.nullcontext)
        assert_same_prune(kernels, w, "tile", view=lambda w: w[::-1])
        assert_same_compress(kernels, sparse.prune(w))
        assert sparse.check(cupy.asarray(w)) is False
        with pytest.raises(InputTypeError, match="one library"):
            sparse.prune(cupy.asarray(w), scores=torch.from_numpy(w).cuda())


def test_work_follows_the_current_stream():
    w = torch.ones(256, 256, dtype=torch.bfloat16, device="cuda")
    assert not sparse.check(w)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        w.zero_()
        assert sparse.check(w)


def test_a_capture_is_refused_and_survives():
    w = sparse.prune(torch.randn(64, 64, dtype=torch.bfloat16, device="cuda"))
    ws, graph = sparse.compress(w), torch.cuda.CUDAGraph()
    ws.to_dense()
    with torch.cuda.graph(graph):
        with pytest.raises(UnsupportedError, match="cannot be captured"):
            sparse.compress(w)
        dense = ws.to_dense()
    graph.replay()
    assert torch.equal(dense, w)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_moves_and_files(library, tmp_path):
    pytest.importorskip(library)
    w = sparse.prune(matrix("normal", (100, 36), FP16))
    on_gpu = sparse.compress(w).T.to("cuda", library=library)
    assert on_gpu.device == "cuda:0"
    assert on_gpu.to("cuda:0") is on_gpu
    sparse.save(on_gpu, tmp_path / "w")
    for moved in (on_gpu, on_gpu.to("cpu"), on_gpu.to("cuda", library="torch"), sparse.load(tmp_path / "w", "cuda")):
        np.testing.assert_array_equal(bits(fetched(moved.to_dense())), bits(w.T))
    with pytest.raises(UnavailableError, match="cuda:99"):
        on_gpu.to("cuda:99")
    with pytest.raises(InputError, match="scores is on cpu"):
        sparse.prune(on_gpu.to_dense(), scores=w.T)


def test_a_matrix_of_more_than_2_to_the_32_elements():
    if torch.cuda.mem_get_info()[0] < 32 << 30:
        pytest.skip("needs 32 GiB of free GPU memory")
    n, k = 34000, 128256
    w = torch.ones(n, k, dtype=torch.bfloat16, device="cuda")
    w[-64:].normal_()
    tail = sparse.prune(w[-64:].cpu(), "tile")
    w = sparse.prune(w, "tile")
    assert torch.equal(w[-64:].cpu(), tail)
    assert torch.equal(sparse.compress(w).to_dense(), w)
    w[-1, -4:] = 1
    with pytest.raises(InputError, match=f"row {n - 1}, group {k // 4 - 1} "):
        sparse.compress(w)
    del w
    torch.cuda.empty_cache()
