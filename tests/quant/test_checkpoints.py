"""Reading and writing the tensors of checkpoints whose layouts are published, and refusing damaged ones."""

import re
import tracemalloc

import numpy as np
import pytest
from support.quantized_files import WRITERS, contents, in_torch, layer

from kirigemm.errors import FormatError, InputError
from kirigemm.quant import from_checkpoint


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("experts", [0, 2])
@pytest.mark.parametrize("held", [dict, in_torch])
def test_a_layer_has_its_values_and_gives_its_tensors_back(name, experts, held):
    tensors, config, dense = layer(name, experts=experts)
    matrix = from_checkpoint(held(tensors), config)
    assert matrix.shape == dense.shape
    assert np.array_equal(matrix.to_dense("fp32"), dense)
    written = matrix.to_checkpoint()
    assert contents(written.tensors) == contents(tensors)
    assert written.quantization_config == config


@pytest.mark.parametrize("name", ["gptq desc_act", "awq", "block fp8"])
def test_a_large_layer_keeps_its_checkpoints_bytes_and_needs_little_more_to_load(name):
    tensors, config, dense = layer(name, 2048, 2048)
    tracemalloc.start()
    matrix = from_checkpoint(tensors, config)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert matrix.nbytes <= 1.002 * sum(tensor.nbytes for tensor in tensors.values())
    assert peak_bytes < matrix.nbytes + 6 * 2**20
    assert np.array_equal(matrix.to_dense("fp32"), dense)
    assert contents(matrix.to_checkpoint().tensors) == contents(tensors)


@pytest.mark.parametrize("seed", range(40))
def test_any_format_at_any_size_that_it_allows(seed):
    rng = np.random.default_rng(seed)
    name = rng.choice([*WRITERS])
    n_step, k_step = (8, 8) if name.startswith(("gptq", "awq")) else (1, 32 if "4" in name or "oss" in name else 1)
    n, k = (step * int(rng.integers(1, 300 // step) ** rng.choice([0, 1, 1, 1])) for step in (n_step, k_step))
    tensors, config, dense = layer(name, n, k, seed, experts=int(rng.integers(3)))
    matrix = from_checkpoint(in_torch(tensors) if seed % 2 else tensors, config)
    assert np.array_equal(matrix.to_dense("fp32"), dense)
    assert contents(matrix.to_checkpoint().tensors) == contents(tensors)


@pytest.mark.parametrize("name", WRITERS)
def test_strides_do_not_matter_and_the_tensors_are_not_kept(name):
    tensors, config, dense = layer(name, 8, 32)
    strided = {key: np.stack([tensor, tensor], -1).copy("F")[..., 0] for key, tensor in tensors.items()}
    matrix = from_checkpoint(in_torch(strided), config)
    for tensor in strided.values():
        tensor[...] = 1
    assert np.array_equal(matrix.to_dense("fp32"), dense)
    assert contents(matrix.to_checkpoint().tensors) == contents(tensors)


MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"experts": {"quant_algo": "NVFP4", "group_size": 16}, "attention": {"quant_algo": "FP8"}},
}


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("modelopt fp8", {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}),
        ("modelopt fp8", {"quantization": MIXED}),
        ("modelopt nvfp4", {"quantization": MIXED}),
        ("modelopt nvfp4", MIXED | {"quant_method": "fp8"}),
        ("block fp8 e8m0", MIXED | {"quant_method": "fp8"}),
    ],
)
def test_modelopts_configs_that_mix_formats_or_name_no_producer_are_read(name, config):
    tensors, _, dense = layer(name)
    assert np.array_equal(from_checkpoint(tensors, config).to_dense("fp32"), dense)


def test_only_what_changes_the_value_is_stored():
    in_order = from_checkpoint(*layer("gptq symmetric")[:2]).encoding
    assert (in_order.reordered, in_order.zero_points) == (False, False)
    assert from_checkpoint(*layer("gptq desc_act")[:2]).encoding.reordered


@pytest.mark.parametrize(("name", "dtype"), [("awq", "float16"), ("block fp8", "bfloat16"), ("gpt-oss", "bfloat16")])
def test_the_default_type_is_that_of_16_bit_scales_or_else_bf16(name, dtype):
    tensors, config, dense = layer(name)
    assert contents({"w": from_checkpoint(tensors, config).to_dense()}) == contents({"w": dense.astype(dtype)})


@pytest.mark.parametrize("name", ["gptq desc_act", "modelopt nvfp4", "tensor fp8"])
def test_a_stack_may_share_its_small_tensors(name):
    tensors, config, dense = layer(name)
    stacked = {key: np.stack([tensor] * 3) if tensor.ndim == 2 else tensor for key, tensor in tensors.items()}
    matrix = from_checkpoint(stacked, config)
    assert np.array_equal(matrix.to_dense("fp32"), [dense] * 3)
    assert contents(matrix.to_checkpoint().tensors) == contents(stacked)
    assert contents(matrix[1].to_checkpoint().tensors) == contents(tensors)


@pytest.mark.parametrize("name", WRITERS)
def test_a_missing_surplus_or_misshapen_tensor_is_refused_by_name(name):
    tensors, config, _ = layer(name)
    with pytest.raises(FormatError, match="'pre_quant_scale'"):
        from_checkpoint(tensors | {"pre_quant_scale": np.ones(160, np.float32)}, config)
    for key, tensor in tensors.items():
        if key == "input_scale":
            continue
        with pytest.raises(FormatError, match=f"'{key}'.*not float64"):
            from_checkpoint(tensors | {key: np.zeros(tensor.shape)}, config)
        if key != "weight":  # one scale suits a weight of any shape
            with pytest.raises(FormatError, match="has shape"):
                from_checkpoint(tensors | {key: np.concatenate([np.atleast_1d(tensor)] * 2, -1)}, config)
        if key != "g_idx" or config["desc_act"]:
            with pytest.raises(FormatError, match=f"needs the tensor '[a-z_]*{key.removeprefix('down_proj_')}"):
                from_checkpoint({other: value for other, value in tensors.items() if other != key}, config)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("block fp8", "weight", np.nan),
        ("block fp8", "weight_scale_inv", np.inf),
        ("block fp8 bf16", "weight_scale_inv", -np.inf),
        ("block fp8 e8m0", "weight_scale_inv", np.nan),
        ("tensor fp8", "weight_scale", np.nan),
        ("awq", "scales", np.nan),
        ("gpt-oss", "down_proj_scales", 255),
        ("modelopt nvfp4", "weight_scale", np.nan),
        ("modelopt nvfp4", "weight_scale_2", np.inf),
        ("gptq symmetric", "qzeros", 0),
        ("gptq desc_act", "g_idx", 99),
    ],
)
def test_a_bad_value_is_refused_by_its_tensors_name(name, key, value):
    tensors, config, _ = layer(name, experts=2)
    tensors[key].flat[-1] = value
    with pytest.raises(FormatError, match=f"'{key}'"):
        from_checkpoint(tensors, config)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ("gptq", {"quant_method": None}, "no quant_method"),
        ("gptq", {"bits": 3}, "bits 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq", {"group_size": 48}, "48"),
        ("gptq", {"group_size": "32"}, "group_size"),
        ("gptq", {"sym": "false"}, "sym"),
        ("gptq symmetric", {"checkpoint_format": "gptq_v2"}, "'qzeros'"),
        ("gptq", {"rotation": "hadamard"}, "rotation 'hadamard'"),
        ("block fp8", {"weight_scale_semantics": "inverse"}, "weight_scale_semantics 'inverse'"),
        ("awq", {"version": "gemv"}, "'gemv'"),
        ("block fp8", {"weight_block_size": [64, 64]}, "64x64"),
        ("block fp8", {"weight_block_size": None}, "'weight_scale_inv'"),
        ("modelopt fp8", {"quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ'"),
        ("modelopt fp8", MIXED | {"quantized_layers": {"experts": {"quant_algo": "W4A8_AWQ"}}}, "'W4A8_AWQ'"),
    ],
)
def test_a_config_that_is_unknown_or_does_not_fit_is_refused(name, change, words):
    tensors, config, _ = layer(name)
    with pytest.raises(InputError, match=re.escape(words)):
        from_checkpoint(tensors, config | change)
