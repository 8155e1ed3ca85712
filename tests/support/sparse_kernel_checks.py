"""The checks that hold the 2:4 kernels to NumPy's bytes, both on a GPU and with their source run on the CPU.

A test class inherits them, and supplies the fixture `kernels`, a `Runner`.
"""

import numpy as np
import pytest
from support.sparse_cases import (
    BF16,
    E4M3,
    FP16,
    FP32,
    INT8,
    KINDS,
    TYPES,
    bits,
    group_size,
    matrix,
    two_of_four,
    without_negative_zeros,
)

from kirigemm import sparse
from kirigemm.errors import InputError
from kirigemm.runtime.arrays import describe

SHAPES = [(1, 1), (3, 6), (64, 64), (67, 261), (36, 520)]
VIEWS = {
    "padded rows": lambda w: w[:, :72],
    "ragged rows": lambda w: w[:, :75],
    "shifted": lambda w: w[1:, 1:73],
    "odd row stride": lambda w: w.reshape(-1)[: 70 * 73].reshape(70, 73)[:, :72],
    "stepped": lambda w: w[::2, ::2],
    "transposed": lambda w: w.T,
}
both_methods = pytest.mark.parametrize("method", ["strip", "tile"])


class Runner:
    """Runs the public functions through the kernels. `put` takes a NumPy array to where they run."""

    def __init__(self, put, running):
        self.put, self._running = put, running

    def __call__(self, function, *arguments, **keywords):
        with self._running():
            return function(*arguments, **keywords)


def fetched(array):
    return describe(array).numpy()


def assert_same_prune(kernels, w, method, scores=None, view=lambda w: w):
    placed_scores, scores = (None, None) if scores is None else (view(kernels.put(scores)), view(scores))
    pruned = kernels(sparse.prune, view(kernels.put(w)), method, scores=placed_scores)
    np.testing.assert_array_equal(bits(fetched(pruned)), bits(sparse.prune(view(w), method, scores=scores)))


def assert_same_compress(kernels, w, view=lambda w: w):
    placed = view(kernels.put(w))
    assert kernels(sparse.check, placed) is True
    ws = kernels(sparse.compress, placed)
    np.testing.assert_array_equal(fetched(ws.data), sparse.compress(view(w)).data)
    np.testing.assert_array_equal(bits(fetched(kernels(ws.to_dense))), without_negative_zeros(view(w)))


class KernelChecks:
    @both_methods
    @pytest.mark.parametrize("dtype", TYPES, ids=str)
    def test_prune(self, kernels, method, dtype):
        for kind in KINDS:
            for shape in SHAPES:
                assert_same_prune(kernels, matrix(kind, shape, dtype), method)

    @pytest.mark.parametrize(
        ("method", "dtype", "score_type"),
        [
            ("strip", BF16, FP16),
            ("strip", INT8, "f8"),
            ("tile", BF16, BF16),
            ("tile", BF16, "f4"),
            ("tile", FP32, "f4"),
        ],
        ids=str,
    )
    def test_prune_by_scores(self, kernels, method, dtype, score_type):
        for kind in KINDS:
            for shape in SHAPES:
                assert_same_prune(kernels, matrix("normal", shape, dtype), method, matrix(kind, shape, score_type, 1))

    @pytest.mark.parametrize("gap", [2.0**-19, 2.0**-22, 2.0**-45, 2.0**-50, 2.0**-120])
    def test_tiles_that_their_smallest_entries_decide(self, kernels, gap):
        rng = np.random.default_rng(0)
        w = np.where(rng.random((32, 256)) < 0.3, 1, gap * rng.integers(1, 9, (32, 256)) / 4).astype(BF16)
        assert_same_prune(kernels, w, "tile")
        assert_same_prune(kernels, w, "tile", -w)

    @pytest.mark.parametrize("dtype", TYPES, ids=str)
    def test_compress(self, kernels, dtype):
        for shape in SHAPES:
            assert_same_compress(kernels, two_of_four(shape, dtype))

    @pytest.mark.parametrize("name", VIEWS)
    @pytest.mark.parametrize("dtype", [BF16, E4M3, FP32], ids=str)
    def test_views(self, kernels, name, dtype):
        view, shape = VIEWS[name], (70, 80)
        w = matrix("normal", shape, dtype)
        assert_same_prune(kernels, w, "strip", view=view)
        assert_same_prune(kernels, w, "tile", None if dtype == E4M3 else matrix("normal", shape, "f4", 1), view=view)
        surrounded = np.full(shape, np.nan, dtype)
        view(surrounded)[...] = two_of_four(view(w).shape, dtype)
        assert_same_compress(kernels, surrounded, view)

    @pytest.mark.parametrize(("row", "column"), [(0, 0), (11, 13), (38, 299), (68, 256)])
    def test_the_first_fault_is_named(self, kernels, row, column):
        zeros = np.zeros((70, 303), BF16)
        faulty = zeros.copy()
        faulty.reshape(-1)[row * 303 + column :] = np.nan
        for method, w, scores in (("strip", faulty, None), ("tile", faulty, zeros), ("tile", zeros, faulty)):
            with pytest.raises(InputError, match=f"NaN at row {row}, column {column},"):
                kernels(sparse.prune, kernels.put(w), method, scores=None if scores is None else kernels.put(scores))
        assert kernels(sparse.check, kernels.put(faulty)) is False
        with pytest.raises(InputError, match=f"row {row}, group {(column + 2) // 4} "):
            kernels(sparse.compress, kernels.put(faulty))

    @pytest.mark.parametrize("dtype", [E4M3, FP32], ids=str)
    def test_faults_are_named_in_the_other_widths(self, kernels, dtype):
        for row, column in [(0, 0), (11, 44), (3, 100), (68, 296)]:
            faulty = np.zeros((70, 303), dtype)
            faulty.reshape(-1)[row * 303 + column :] = np.nan
            with pytest.raises(InputError, match=f"NaN at row {row}, column {column},"):
                kernels(sparse.prune, kernels.put(faulty))
            with pytest.raises(InputError, match=f"row {row}, group {column // group_size(dtype)} "):
                kernels(sparse.compress, kernels.put(faulty))

    @pytest.mark.parametrize("dtype", [FP16, E4M3, FP32], ids=str)
    def test_each_crowded_pattern_is_found(self, kernels, dtype):
        size = group_size(dtype)
        for nonzeros in range(1 << size):
            w = np.full((16, 16), -0.0, dtype)
            bits(w)[9, 8 : 8 + size] = [nonzeros >> i & 1 for i in range(size)]
            assert kernels(sparse.check, kernels.put(w)) is (nonzeros.bit_count() <= size // 2)
