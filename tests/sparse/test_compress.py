import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from support.sparse_cases import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    INT8,
    TYPES,
    bits,
    matrix,
    reference_decode,
    two_of_four,
    without_negative_zeros,
)

from kirigemm import sparse
from kirigemm.errors import InputError, InputTypeError, UnsupportedError
from kirigemm.sparse import _chunks


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (64, 64), (100, 36), (65, 131), (0, 8), (8, 0)], ids=str)
def test_the_bytes_follow_the_format_and_round_trip(dtype, shape):
    w = two_of_four(shape, dtype)
    assert sparse.check(w) is True
    ws = sparse.compress(w)
    expected = without_negative_zeros(w)
    padding = [(0, -shape[0] % 64), (0, -shape[1] % (128 // dtype.itemsize))]
    np.testing.assert_array_equal(reference_decode(ws.data, dtype), np.pad(expected, padding))
    np.testing.assert_array_equal(bits(sparse.to_dense(ws)), expected)
    assert ws.to_dense().dtype == dtype


def test_padding_is_positive_zero_with_the_first_pair():
    data = sparse.compress(np.full((1, 1), -0.0, BF16)).data
    assert data.tobytes() == bytes(4096) + b"\x44" * 512


def test_negative_zero_is_zero():
    w = np.tile(np.array([-0.0, 1, -0.0, 2], BF16), (64, 32))
    assert (sparse.compress(w).to_dense().astype(np.float32).sum(axis=1) == 96).all()


def test_0x80_is_zero_in_fp8_but_not_in_int8():
    w = np.full((1, 4), 0x80, np.uint8)
    assert [sparse.check(w.view(dtype)) for dtype in (E4M3, E5M2, INT8)] == [True, True, False]


def test_float32_is_one_of_two():
    w = np.zeros((3, 7), FP32)
    assert sparse.compress(w).dtype == "fp32"
    w[1, 2:4] = 1
    with pytest.raises(InputError, match=r"not 1:2 sparse: row 1, group 1 \(columns 2 to 3\)"):
        sparse.compress(w)


@pytest.mark.parametrize("dtype", [FP16, INT8, FP32], ids=str)
def test_views_and_chunk_borders_change_nothing(monkeypatch, dtype):
    w = two_of_four((150, 300), dtype)
    expected = sparse.compress(w)
    monkeypatch.setattr(_chunks, "CHUNK_ELEMENTS", 8192)
    np.testing.assert_array_equal(sparse.compress(np.asfortranarray(w)).data, expected.data)
    np.testing.assert_array_equal(bits(expected.to_dense()), without_negative_zeros(w))


@pytest.mark.parametrize("value", [1, np.nan, 2.0**-133])
def test_the_first_crowded_group_is_named(value, monkeypatch):
    monkeypatch.setattr(_chunks, "CHUNK_ELEMENTS", 8192)
    w = np.zeros((130, 303), BF16)
    w[71, 0:4] = w[70, 300:303] = value
    assert sparse.check(w) is False
    with pytest.raises(InputError, match=r"row 70, group 75 \(columns 300 to 302\)"):
        sparse.compress(w)


def test_size_and_transpose():
    w = sparse.prune(matrix("normal", (128, 192), BF16))
    ws = sparse.compress(w)
    assert (ws.shape, ws.dtype, ws.device, ws.nbytes) == ((128, 192), "bf16", "cpu", w.nbytes * 9 // 16)
    assert (ws.T.shape, ws.T.transposed, ws.T.T.transposed) == ((192, 128), True, False)
    assert ws.T.data is ws.data
    for clone in (ws.T, copy.deepcopy(ws.T), pickle.loads(pickle.dumps(ws.T))):
        np.testing.assert_array_equal(clone.to_dense(), w.T)


def test_data_must_suit_the_shape():
    data = sparse.compress(np.zeros((128, 64), BF16)).data
    for wrong, shape in ((data, (129, 64)), (data.view(np.int8), (128, 64)), (data[:, ::-1], (128, 64))):
        with pytest.raises(InputError, match="contiguous uint8"):
            sparse.SparseMatrix(wrong, shape, "bf16")
    with pytest.raises(InputTypeError, match="takes a SparseMatrix"):
        sparse.to_dense(data)


@pytest.mark.parametrize("name", [dtype.name for dtype in TYPES])
def test_torch_tensors_give_the_same_bytes(name):
    torch = pytest.importorskip("torch")
    w = matrix("normal", (70, 90), np.dtype(name))
    tensor = torch.from_numpy(w.view(f"i{w.itemsize}")).view(getattr(torch, name))
    pruned = sparse.prune(torch.nn.Parameter(tensor, tensor.is_floating_point()).T, "tile", scores=tensor.T.float())
    ws = sparse.compress(pruned)
    assert torch.equal(ws.to_dense().float(), pruned.float())
    expected = sparse.compress(sparse.prune(w.T, "tile", scores=w.T.astype(FP32)))
    np.testing.assert_array_equal(ws.to("cpu", library="numpy").data, expected.data)
    assert torch.equal(expected.to(torch.device("cpu"), library="torch").data, ws.data)
    assert ws.to("cpu") is ws
    with pytest.raises(UnsupportedError, match="meta"):
        sparse.check(tensor.to("meta"))
    with pytest.raises(UnsupportedError, match="strided"):
        sparse.check(tensor.float().to_sparse())


@pytest.mark.parametrize(
    ("device", "library", "message"),
    [("gpu", None, "must be 'cpu'"), ("cpu", "jax", "Unknown array library"), ("cuda", "numpy", "cannot live on")],
)
def test_bad_destinations(device, library, message):
    with pytest.raises(InputError, match=message):
        sparse.compress(np.zeros((4, 4), BF16)).to(device, library=library)


@pytest.mark.parametrize("shape", [(1024, 1024), (64, 16384)], ids=str)
def test_temporaries_do_not_grow_with_the_matrix(shape, monkeypatch):
    monkeypatch.setattr(_chunks, "CHUNK_ELEMENTS", 8192)
    w = matrix("normal", shape, BF16)
    tracemalloc.start()
    try:
        sparse.compress(sparse.prune(w, "tile")).to_dense()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2 * w.nbytes


def test_a_matrix_takes_any_pair_of_integers_for_its_shape():
    data = sparse.compress(np.zeros((6, 8), np.float16)).data
    assert sparse.SparseMatrix(data, [6, np.int64(8)], "fp16").shape == (6, 8)
    for shape in ((6, 8, 1, 1), (6.0, 8), 6):
        with pytest.raises(InputError, match="two integers"):
            sparse.SparseMatrix(data, shape, "fp16")


def test_a_compiled_function_may_prune_compress_and_expand():
    torch = pytest.importorskip("torch")

    def pruned(w):
        return sparse.compress(sparse.prune(w * 2)).to_dense() + 1

    w = torch.randn(8, 32).bfloat16()
    assert torch.equal(torch.compile(pruned, backend="aot_eager")(w), pruned(w))
