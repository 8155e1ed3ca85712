"""kirigemm.compat.cusparselt on a GPU: beside NVIDIA's library where nvmath is installed, and alone."""

import gc
import inspect
import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.cusparselt_cases import assert_right, cold_and_warm, drawn, precompile
from support.cusparselt_client import STRIP, TYPES, Case, Program, context
from support.cusparselt_mistakes import INT8, MISTAKES
from support.sparse_cases import bits, group_size, matrix

from kirigemm.compat import cusparselt as ours

pytestmark = pytest.mark.gpu

SHARED_CASES = [drawn(seed) for seed in range(216)]
OUR_CASES = [drawn(seed, beyond=True) for seed in range(1000, 1018)]
RELU, THRESHOLD, GELU = ("ACTIVATION_RELU", 1), ("ACTIVATION_RELU_THRESHOLD", 20), ("ACTIVATION_GELU_SCALING", 0.5)


@pytest.fixture(scope="module")
def nvidia():
    return pytest.importorskip("nvmath.bindings.cusparseLt", reason="needs nvmath-python")


@pytest.fixture(scope="module")
def shared_kernels(nvidia):
    if "PYTEST_XDIST_WORKER" not in os.environ:  # workers share the compiling out as they go
        precompile(SHARED_CASES)


def name_of(case):
    return f"{case.seed}-{case.types[0]}-{case.types[3]}-sparse-{case.sparse}"


def tile_magnitudes(program, flat):
    """As the library takes them, in the elements' own type, where that of int8's -128 wraps round."""
    magnitudes = np.abs(program.layouts[program.case.sparse].view(flat)).astype(np.float64)
    size, (batches, rows, columns) = group_size(flat.dtype), magnitudes.shape
    return magnitudes.reshape(batches, rows // size, size, columns // size, size).sum(axis=(2, 4))


@pytest.mark.usefixtures("shared_kernels")
@pytest.mark.parametrize("case", SHARED_CASES, ids=name_of)
def test_both_libraries_give_the_same(nvidia, case):
    with Program(nvidia, case) as theirs, Program(ours, case) as mine:
        assert theirs.check() == mine.check() == 1
        their_pruned, my_pruned = theirs.prune(), mine.prune()
        assert theirs.check() == mine.check() == 0
        if case.method == STRIP:
            np.testing.assert_array_equal(bits(my_pruned), bits(their_pruned))
        else:
            np.testing.assert_allclose(tile_magnitudes(mine, my_pruned), tile_magnitudes(theirs, their_pruned), 2**-20)
        mine.memory[case.sparse].write(their_pruned)
        assert_right(case, theirs.values, cold_and_warm(mine))
        if case.types[0] != "fp32":  # 0.8.0 hangs in some layouts
            assert_right(case, theirs.values, theirs.multiply())


@pytest.mark.parametrize("kind", ["bf16", "fp16", "fp32", "e4m3", "e5m2", "int8"])
def test_awkward_values_are_pruned_alike(nvidia, kind):
    case, dtype = Case(types=(kind,) * 4, second_form=True), TYPES[kind][1]
    any_bits = np.random.default_rng(0).integers(0, 256, case.m * case.k * dtype.itemsize, np.uint8).view(dtype)
    for values in (any_bits, *(matrix(name, any_bits.shape, dtype) for name in ("ties", "wide", "extremes"))):
        with Program(nvidia, case) as theirs, Program(ours, case) as mine:
            theirs.values["a"] = mine.values["a"] = values
            np.testing.assert_array_equal(bits(mine.prune()), bits(theirs.prune()))


@pytest.mark.parametrize(("status", "mistake", "reason"), MISTAKES)
def test_nvidia_gives_the_statuses_that_ours_are_held_to(nvidia, status, mistake, reason):
    with Program(nvidia) as program, pytest.raises(nvidia.cuSPARSELtError) as raised:
        mistake(program)
    assert raised.value.status == status


def test_the_names_and_defaults_are_nvidias(nvidia):
    assert sorted(ours.__all__) == [name for name in dir(nvidia) if not name.startswith("_")]
    for name in ours.__all__:
        mine, theirs = getattr(ours, name), getattr(nvidia, name)
        if hasattr(mine, "__members__"):
            assert dict(mine.__members__) == dict(theirs.__members__)
        elif name.islower():
            declared = theirs.__doc__.partition("(")[2].partition(")")[0].replace(",", "").split()[1::2]
            assert list(inspect.signature(mine).parameters) == declared
    for status in range(-1, 13):
        assert ours.get_error_name(status) == nvidia.get_error_name(status)
        assert ours.get_error_string(status) == nvidia.get_error_string(status)

    unlike = {"CONFIG_MAX_ID", "SPARSE_MAT_POINTER", "BIAS_STRIDE"}  # its getter writes half of the last
    with Program(nvidia) as theirs, Program(ours) as mine:
        for kind, target in ((ours.MatmulDescAttribute, "product"), (ours.MatmulAlgAttribute, "algorithm")):
            for name in kind.__members__.keys() - unlike:
                assert mine.attribute(name)[1] is theirs.attribute(name)[1]
                assert mine.get(getattr(mine, target), name) == theirs.get(getattr(theirs, target), name)


@pytest.mark.parametrize(
    ("first", "moment", "second"),
    [
        (THRESHOLD, "algorithm", RELU),
        (RELU, "algorithm", THRESHOLD),
        (RELU, "plan", GELU),
        (GELU, "plan", RELU),
        (RELU, "plan", THRESHOLD),
    ],
)
def test_attributes_count_until_the_same_moment(nvidia, first, moment, second):
    results = []
    for library in (nvidia, ours):
        with Program(library, replace(INT8, alpha=2**-11, matmul_attributes=(first,))) as program:
            program.prune()
            getattr(program, moment)
            program.set(program.product, *second)
            results.append(program.multiply().astype(int))
    assert np.abs(results[0] - results[1]).max() <= 1


@pytest.mark.parametrize("case", OUR_CASES, ids=name_of)
def test_what_only_ours_runs(case):
    with Program(ours, case) as program:
        program.prune()
        assert program.check(preset=7) == 0
        assert_right(case, program.values, program.multiply())


def test_a_search_leaves_the_product_and_a_plan_that_gives_it():
    case = Case(m=512, n=64, k=2048, algorithm_attributes=(("CONFIG_ID", 40),))
    with Program(ours, case) as program:
        program.prune()
        assert_right(case, program.values, program.multiply("matmul_search"))
        assert program.get(program.algorithm, "CONFIG_ID") < 4
        program.memory["d"].write(program.values["d"])
        assert_right(case, program.values, program.multiply())


def test_more_batches_than_a_grid_has_rows():
    case = Case(m=4, n=8, k=8, batches=70_001)
    with Program(ours, case) as program:
        assert program.check() == 1
        program.prune()
        assert_right(case, program.values, program.multiply())


def test_every_step_is_captured_on_the_callers_stream_and_outlives_its_plan():
    torch = pytest.importorskip("torch")
    case, graph = Case(m=96, n=40, k=100, alpha=0.5, beta=2, bias="bf16"), torch.cuda.CUDAGraph()
    with Program(ours, case) as program:
        program.compress()
        arguments, memory, stream = program.arguments(), program.memory, torch.cuda.Stream()
        weights, streams = memory["a"].address, np.array([stream.cuda_stream], np.intp)
        buffers = memory["compressed"].address, memory["buffer"].address
        gc.collect()  # freeing memory waits for the device, which would end the capture
        with torch.cuda.graph(graph, stream=stream):
            ours.sp_mma_prune(program.handle, program.product, weights, weights, STRIP, stream.cuda_stream)
            ours.sp_mma_prune_check(program.handle, program.product, weights, buffers[1], stream.cuda_stream)
            ours.sp_mma_compress(program.handle, program.plan, weights, *buffers, stream.cuda_stream)
            ours.matmul(**arguments | {"streams": streams.ctypes.data, "num_streams": 1})
        np.testing.assert_array_equal(bits(program.read("d")), bits(program.values["d"]))
    graph.replay()
    context().synchronize()
    assert memory["buffer"].read(np.int32)[0] == 0
    assert_right(case, program.values | {"a": program.read("a")}, program.read("d"))


def test_the_manuals_example():
    torch = pytest.importorskip("torch")
    page, names = (Path(__file__).parents[2] / "docs" / "cusparselt.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    torch.testing.assert_close(names["y"].float(), names["x"].float() @ names["w"].float().T, rtol=2**-7, atol=2**-7)
