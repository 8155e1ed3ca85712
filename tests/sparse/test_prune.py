import numpy as np
import pytest
from support.sparse_cases import BF16, FP16, FP32, KINDS, TILE_MASKS, TYPES, bits, matrix, reference_prune

from kirigemm import sparse
from kirigemm.errors import InputError, InputTypeError, UnsupportedError
from kirigemm.sparse import _chunks

both_methods = pytest.mark.parametrize("method", ["strip", "tile"])


@both_methods
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_prune_is_the_exact_best(method, dtype, kind):
    w = matrix(kind, (13, 27), dtype)
    pruned = sparse.prune(w, method)
    assert pruned.dtype == dtype
    np.testing.assert_array_equal(bits(pruned), reference_prune(w, method))


@both_methods
@pytest.mark.parametrize(("dtype", "score_type"), [(FP16, BF16), (FP16, FP32), (FP32, FP32)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_scores_rank_with_their_sign(method, dtype, score_type, kind):
    w, scores = matrix("normal", (15, 22), dtype), matrix(kind, (15, 22), score_type, seed=1)
    np.testing.assert_array_equal(bits(sparse.prune(w, method, scores=scores)), reference_prune(w, method, scores))


def test_tile_finds_each_of_the_90_masks():
    assert len(TILE_MASKS) == 90
    w = np.ones((4, 360), FP16)
    for tile, mask in enumerate(TILE_MASKS):
        for row, column in mask:
            w[row, 4 * tile + column] = 2
    np.testing.assert_array_equal(sparse.prune(w, "tile"), np.where(w == 2, w, 0))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_tile_is_valid_for_both_transposes_and_strip_is_not(dtype):
    w = matrix("normal", (67, 130), dtype)
    assert sparse.check(sparse.prune(w, "tile").T)
    assert not sparse.check(sparse.prune(w, "strip").T)


@both_methods
def test_views_and_chunk_borders_change_nothing(method, monkeypatch):
    w = matrix("normal", (301, 140), BF16).T[::-1, ::2]
    expected = bits(sparse.prune(w.copy(), method))
    monkeypatch.setattr(_chunks, "CHUNK_ELEMENTS", 256)
    np.testing.assert_array_equal(bits(sparse.prune(w, method)), expected)


@both_methods
def test_the_first_nan_is_named(method, monkeypatch):
    monkeypatch.setattr(_chunks, "CHUNK_ELEMENTS", 256)
    clean, w = np.ones((9, 200), BF16), np.ones((9, 200), BF16)
    w[6, 3] = w[5, 199] = np.nan
    for weights, scores in ((w, None), (w, clean), (clean, w)):
        with pytest.raises(InputError, match="NaN at row 5, column 199"):
            sparse.prune(weights, method, scores=scores)


ONES = np.ones((4, 8), FP16)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"w": [[1.0] * 4]}, InputTypeError, "array, not list"),
        ({"w": ONES[0]}, InputError, "two dimensions"),
        ({"w": ONES.astype(np.float64)}, UnsupportedError, "float64"),
        ({"w": ONES.astype(">f2")}, UnsupportedError, ">f2"),
        ({"w": np.broadcast_to(ONES[0, 0], (1, 2**31))}, UnsupportedError, "past the limit"),
        ({"w": ONES, "method": "tiles"}, InputError, "Did you mean 'tile'"),
        ({"w": ONES, "scores": ONES.T}, InputError, r"scores has shape \(8, 4\)"),
        ({"w": ONES, "scores": ONES.astype(int)}, InputTypeError, "scores must hold"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        sparse.prune(**arguments)
