"""QuantizedMatrix: its layout and values, and how it is indexed, joined, copied and stored."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from support.quantized import ENCODINGS, build, draw, values
from support.quantized_files import WRITERS, contents, in_torch, layer

from kirigemm.errors import FormatError, InputError, InputTypeError, UnsupportedError
from kirigemm.quant import FORMATS, QuantizedMatrix, concatenate, from_checkpoint, quantize, stack


def read(name, held=dict, **options):
    tensors, config, dense = layer(name, **options)
    return from_checkpoint(held(tensors), config), tensors, dense


def same(a, b):
    return contents({"": a}) == contents({"": b})


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (200, 150), (2, 129, 256)])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_the_bytes_are_those_that_the_format_describes(encoding, shape, library):
    numbers = draw(encoding, shape, exact=False)
    matrix = build(encoding, **numbers).to("cpu", library=library)
    unfactored = values(encoding._replace(row_factors=False), **numbers).astype(np.float32)
    dense = unfactored * numbers["factors"][..., None] if encoding.row_factors else unfactored
    for dtype in ("float32", "bfloat16", "float16"):
        assert same(matrix.to_dense(dtype), dense.astype(dtype))
    assert same(matrix.T.to_dense("fp32"), dense.swapaxes(-1, -2))
    assert same(concatenate([matrix]).data, matrix.data)  # which unpacks and packs


@pytest.mark.parametrize("name", WRITERS)
def test_a_stack_is_built_and_taken_apart_with_its_checkpoints(name):
    singles, tensors, dense = zip(*(read(name, seed=seed) for seed in range(3)), strict=True)
    stacked = stack(singles)
    assert np.array_equal(stacked.to_dense("fp32"), dense)
    assert np.shares_memory(stacked[-1].data, stacked.data)
    assert [contents(matrix.to_checkpoint().tensors) for matrix in stacked] == [*map(contents, tensors)]
    last_two = {key: np.stack([tensors[1][key], tensors[2][key]]) for key in tensors[0]}
    assert contents(stacked[1:].to_checkpoint().tensors) == contents(last_two)
    assert stacked.T[0].shape == (160, 136)


@pytest.mark.parametrize("name", ["gptq", "awq", "block fp8", "tensor fp8", "modelopt nvfp4", "gpt-oss"])
@pytest.mark.parametrize("rows", [(128, 72), (72, 136, 8)])
@pytest.mark.parametrize(("experts", "held"), [(0, dict), (2, in_torch)])
def test_joined_layers_keep_their_values_and_their_checkpoints(name, rows, experts, held):
    pieces, tensors, dense = zip(*(read(name, held, n=n, seed=n, experts=experts) for n in rows), strict=True)
    joined = pickle.loads(pickle.dumps(concatenate(pieces)))
    assert np.array_equal(joined.to_dense("fp32"), np.concatenate(dense, -2))
    assert [contents(piece.to_checkpoint().tensors) for piece in joined.split()] == [*map(contents, tensors)]
    if name in ("tensor fp8", "modelopt nvfp4") or (name == "block fp8" and rows[0] % 128):
        with pytest.raises(UnsupportedError, match="split"):
            joined.to_checkpoint()
    else:
        assert same(from_checkpoint(*joined.to_checkpoint()).data, joined.data)


def test_matrices_that_differ_are_not_put_together():
    first = read("gptq desc_act")[0]
    with pytest.raises(UnsupportedError, match="g_idx"):
        concatenate([first, read("gptq desc_act", seed=1)[0]])
    assert concatenate([first, first]).shape == (272, 160)
    for join in (stack, concatenate):
        for other in (read("awq")[0], read("gptq desc_act", k=128)[0], first.T, first.to("cpu", library="torch"), None):
            with pytest.raises(InputError):
                join([first, other])
    with pytest.raises(InputError, match="one format"):
        stack([read("gpt-oss")[0], read("fp4 in fp8")[0]])


@pytest.mark.parametrize("format", FORMATS)
def test_a_copy_or_a_pickle_is_the_same_matrix(format):
    matrix = quantize(torch.randn(2, 70, 96, generator=torch.Generator().manual_seed(0)), format).T
    file = io.BytesIO()
    torch.save(matrix, file)
    with torch.serialization.safe_globals([QuantizedMatrix]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for other in (copy.deepcopy(matrix), pickle.loads(pickle.dumps(matrix)), loaded):
        assert other.data.data_ptr() != matrix.data.data_ptr()
        assert same(other.data, matrix.data)
        assert same(other.to_dense(), matrix.to_dense())
        assert contents(other.to_checkpoint().tensors) == contents(matrix.to_checkpoint().tensors)
    assert same(stack([matrix.T[0], loaded.T[1]]).data, matrix.data)
    assert copy.copy(matrix).data is matrix.data
    assert matrix.to("cpu") is matrix


def test_a_pickle_holds_the_checkpoints_tensors_and_a_version():
    matrix, tensors, _ = read("awq")
    stored = pickle.dumps(matrix, protocol=4)
    assert tensors["qweight"].tobytes() in stored
    with pytest.raises(FormatError, match="version 2"):
        pickle.loads(stored.replace(b"version\x94K\x01", b"version\x94K\x02"))


def test_a_file_whose_tensors_are_filled_after_unpickling_is_refused():
    file = io.BytesIO()
    torch.save(read("awq", in_torch)[0], file, _use_new_zipfile_serialization=False)
    with pytest.raises(FormatError, match="legacy"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_data_of_the_wrong_size_or_an_index_into_one_matrix_is_refused():
    matrix = read("awq")[0]
    with pytest.raises(InputError, match="contiguous uint8"):
        QuantizedMatrix(matrix.data[:-1], matrix.shape, matrix.encoding)
    with pytest.raises(InputTypeError, match="encoding"):
        QuantizedMatrix(matrix.data, matrix.shape, "int4")
    with pytest.raises(InputTypeError, match="stack"):
        matrix[0]
    with pytest.raises(InputError, match="step"):
        stack([matrix] * 3)[::2]


def test_a_compiled_function_may_make_and_expand_a_matrix():
    def rounded(w):
        matrix = from_checkpoint(*quantize(w * 2, "nvfp4").to_checkpoint())
        return stack(concatenate([matrix, matrix]).split()).to_dense() + 1

    w = torch.randn(8, 32)
    assert torch.equal(torch.compile(rounded, backend="aot_eager")(w), rounded(w))


def test_a_compiled_function_may_take_a_varying_part_of_a_stack():
    matrix = quantize(torch.randn(3, 8, 32), "int8")
    parts = torch.compile(lambda i: matrix[i].data + matrix[i:].data, backend="eager", fullgraph=True, dynamic=True)
    assert all(torch.equal(parts(i), matrix.data[i] + matrix.data[i:]) for i in (2, 0))


def test_a_bad_index_or_count_of_scales_is_told_what_the_stack_has():
    tensors, config, _ = layer("tensor fp8", experts=3)
    with pytest.raises(FormatError, match=r"needs \[3, 1\]"):
        from_checkpoint(tensors | {"weight_scale": tensors["weight_scale"][:2]}, config)
    with pytest.raises(IndexError, match="stack of 3"):
        from_checkpoint(tensors, config)[3]
    with pytest.raises(InputTypeError, match="one integer or slice"):
        from_checkpoint(tensors, config)[:, :8]


@pytest.mark.parametrize("join", [stack, concatenate])
def test_matrices_from_different_types_expand_to_one_that_holds_them_all(join):
    small, large = torch.ones(4, 16).half(), torch.full((4, 16), 2.0**20).bfloat16()
    assert join([quantize(small, "mxfp4"), quantize(large, "mxfp4")]).to_dense().max() == 2**20
