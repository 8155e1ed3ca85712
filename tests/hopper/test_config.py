import dataclasses
import itertools
import random
import struct

import pytest

import kirigemm as kg
from kirigemm import hardware
from kirigemm.calibration import suite
from kirigemm.errors import InputError, InputTypeError, UnsupportedError
from kirigemm.kernels import hopper
from kirigemm.kernels.epilogue import PLAIN
from kirigemm.kernels.gemm import packed
from kirigemm.kernels.hopper.candidates import candidates
from kirigemm.kernels.hopper.scheduler.scheduler import divisor
from kirigemm.kernels.hopper.source import source
from kirigemm.kernels.hopper.spec import fitted, spec_of
from kirigemm.kernels.hopper.tile import SMEM_LIMIT_BYTES
from kirigemm.kernels.structs import Struct
from kirigemm.launch import TensorMap
from kirigemm.problem import Limits

H200 = hardware.profile("h200")
GOOD = {"tile_m": 16, "tile_n": 64, "swap": True, "stages": 4}


def launch(problem, config, out_strides=None, out_aligned=True):
    gemm = packed(problem)
    out = gemm.out._replace(strides=out_strides or gemm.out.strides, aligned=out_aligned)
    return hopper.launch(gemm._replace(out=out), config, H200).launches[0]


every_menu = pytest.mark.parametrize(
    "kind", [kg.Problem(1, 1, 1, dtype, sparse).kind for dtype in ("bf16", "e4m3", "int8") for sparse in (False, True)]
)


@every_menu
@pytest.mark.parametrize(("sliced", "most", "most_in_bf16"), [(False, 24, 38), (True, 8, 17)])
def test_one_weight_needs_few_kernels(kind, sliced, most, most_in_bf16):
    """Dense 16-bit products have more tiles for misaligned inputs."""
    limit = most_in_bf16 if kind == kg.Problem(1, 1, 1, "bf16").kind else most
    assert 0 < len({source(each.spec) for each in candidates(kind) if each.workspace == sliced}) <= limit


@every_menu
@pytest.mark.parametrize(("sliced", "most"), [(False, 24), (True, 8)])
def test_one_aligned_weight_needs_few_kernels(kind, sliced, most):
    aligned = (each for each in candidates(kind) if not each.counts(H200, Limits()).needs_misalignment)
    assert 0 < len({source(each.spec) for each in aligned if each.workspace == sliced}) <= most


@every_menu
def test_everything_fits_in_shared_memory(kind):
    for candidate in candidates(kind):
        spec, limit = candidate.spec, SMEM_LIMIT_BYTES[candidate.ctas_per_sm]
        assert candidate.max_stages >= 3
        assert spec.stages_offset_bytes + candidate.max_stages * spec.format.stage_bytes <= limit
        assert spec.least_smem_bytes <= limit
        assert spec.stages_offset_bytes % 1024 == spec.format.stage_bytes % 1024 == 0  # the swizzle's period


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"stages": 0}, InputError, "stages must be at least 1"),
        ({"stages": 4.0}, InputTypeError, "stages must be of type int"),
        ({"swap": 1}, InputTypeError, "swap must be of type bool"),
        ({"split_k": 17}, InputError, "at most 16"),
        ({"split_k": 2, "multicast": "x"}, InputError, "not both"),
        ({"multicast": "non"}, InputError, "Did you mean 'none'"),
        ({"tile_m": 40}, InputError, "no 40x64 tile"),
        ({"stages": 1}, InputError, "takes 2 to 11 stages"),
        ({"stages": 6, "ctas_per_sm": 2}, InputError, "takes 2 to 5 stages"),
        ({"tile_m": 256, "tile_n": 128, "ctas_per_sm": 2}, InputError, "fits 1 to an SM"),
    ],
)
def test_a_bad_config_is_refused_by_name(change, error, message):
    with pytest.raises(error, match=message):
        launch(kg.Problem(16, 64, 64), kg.Config(**GOOD | change))


def test_a_sparse_weight_must_be_the_a_operand():
    with pytest.raises(InputError, match="swap=True"):
        launch(kg.Problem(64, 64, 64, sparse=True), kg.Config(tile_m=64, tile_n=64, swap=False, stages=4))


def test_more_tiles_than_a_grid_can_count_are_refused():
    with pytest.raises(UnsupportedError, match="tiles of 16x64"):
        launch(kg.Problem(2**30, 2**30, 64), kg.Config(**GOOD))


def test_every_ranked_config_is_valid_and_launches_its_own_grid():
    shapes = list(itertools.islice(suite.random_shapes(seed=7), 12))
    plain = [kg.Problem(*shape, sparse=sparse) for shape in shapes for sparse in (False, True)]
    for problem in plain + list(itertools.islice(suite.random_problems(seed=7), 13)):
        for choice in kg.rank(problem, H200, top=None):
            config = choice.config
            assert dataclasses.replace(config) == config  # runs the checks that selection skips
            described = launch(problem, config)
            assert (described.grid[0], described.cluster) == (config.grid, config.cluster)


def test_a_multiplication_stands_for_a_division_exactly():
    draw, most = random.Random(0), 2**31 - 1
    near_powers = (2**power + step for power in range(1, 31) for step in (-1, 0, 1))
    for value in (*near_powers, most, *(int(2 ** draw.uniform(0, 31)) for _ in range(500))):
        multiplier, shift = struct.unpack("<II", divisor(value))
        for dividend in (0, value - 1, value, most // value * value - 1, most // value * value, most):
            assert 2 * dividend * multiplier >> 32 >> shift == dividend // value


def test_parameters_are_padded_as_the_compiler_pads_them():
    inner = Struct("Inner", a="u32")
    outer = Struct("Outer", a="u32", b=inner, c="u32", d="i64")
    assert struct.unpack("<4q", outer.pack(a=1, b=inner.pack(a=2), c=3, d=4)) == (1, 2, 3, 4)


def test_a_config_is_cut_down_to_a_smaller_problem():
    described = launch(kg.Problem(1, 64, 256), kg.Config(**GOOD, split_k=16))
    assert (described.grid, described.cluster) == ((2, 1, 1), 2)  # 256 is two stages of 128


@pytest.mark.parametrize(
    ("n", "strides", "aligned", "by_tma"),
    [
        (64, (64, 1), True, True),
        (64, (1, 16), True, True),
        (64, (64, 1), False, False),
        (64, (68, 1), True, False),
        (60, (64, 1), True, False),  # a line would end inside a 16-byte piece
        (64, (128, 2), True, False),
    ],
)
def test_tma_stores_only_an_output_that_it_can_address(n, strides, aligned, by_tma):
    config = kg.Config(**GOOD | {"tile_m": 8})
    in_turn, at_once = (
        launch(kg.Problem(16, n, 64), dataclasses.replace(config, grid=grid), strides, aligned) for grid in (1, 2)
    )
    assert isinstance(in_turn.parameters[2], TensorMap) == by_tma
    assert not isinstance(at_once.parameters[2], TensorMap)  # threads store a CTA's last tile


def test_batch_strides_that_do_not_merge_share_one_coordinate():
    # Heads of [batch, tokens, heads, 64], as attention has them.
    gemm = packed(kg.Problem(100, 100, 64, batch=6))
    heads = gemm.x._replace(strides=(192, 1), batch_strides=(19200, 64))
    out = gemm.out._replace(batch_strides=(30000, 10000))
    described = hopper.launch(
        gemm._replace(x=heads, w=heads, out=out, batch_shape=(2, 3)), kg.Config(**GOOD), H200
    ).launches[0]
    assert (described.parameters[0].sizes, described.parameters[0].strides_bytes) == ((64, 100, 303), (384, 128))


@pytest.mark.parametrize("budget", [1, 2, 7, 100])
def test_a_choice_keeps_to_its_limits(budget):
    for problem in itertools.islice(suite.random_problems(seed=budget), 26):
        for choice in kg.rank(problem, H200, top=None, sm_budget=budget):
            assert launch(problem, choice.config).grid[0] <= budget
        assert {choice.config.split_k for choice in kg.rank(problem, H200, top=None, batch_invariant=True)} == {1}


@pytest.mark.parametrize(
    ("shape", "grid", "ctas", "workspace_tiles"),
    [((16, 128, 65536), 132, 132, 132), ((16, 64 * 140, 4096), 132, 132, 128), ((16, 64, 256), 132, 2, 2)],
)
def test_the_last_wave_is_cut_into_slices_that_fill_the_grid(shape, grid, ctas, workspace_tiles):
    config = kg.Config(**GOOD, grid=grid, workspace=True)
    (product, _), workspace_bytes = hopper.launch(packed(kg.Problem(*shape)), config, H200)
    assert (product.grid, workspace_bytes) == ((ctas, 1, 1), workspace_tiles * 16 * 64 * 4)


def test_the_workspace_is_at_most_64_mib():
    config = kg.Config(tile_m=256, tile_n=128, swap=True, stages=3, grid=10**6, workspace=True)
    assert hopper.launch(packed(kg.Problem(256, 128, 2**24)), config, H200).workspace_bytes == 2**26


def test_a_split_in_a_cluster_takes_the_place_of_the_workspace():
    assert dataclasses.replace(kg.Config(**GOOD, workspace=True), split_k=4) == kg.Config(**GOOD, split_k=4)


def test_a_config_keeps_running_where_a_transposed_operand_is_padded():
    """Its stages are larger there, so it gets as many as fit."""
    kind = kg.Problem(1, 1, 1, layout="tn").kind
    configs = [each.config() for each in candidates(kg.Problem(1, 1, 1).kind)]
    cut = [fitted(config, kind, PLAIN) for config in configs]
    assert cut != configs
    assert all(2 <= config.stages <= spec_of(config, kind).max_stages(config.ctas_per_sm) for config in cut)
