"""The grouped calls on host arrays, and what they refuse."""

import importlib

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from support import experts_cases as cases

import kirigemm as kg
from kirigemm.errors import InputError, InputTypeError, UnsupportedError


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("seed", range(30))
def test_drawn_products_and_layers_agree_with_float64(seed):
    cases.check_grouped(seed, "cpu")
    cases.check_layer(seed, "cpu")


@pytest.mark.parametrize("check", [*cases.FAULTS, *cases.CALLS])
def test_a_fault_of_other_libraries_is_absent(check):
    check("cpu")


def test_the_compiler_takes_both_calls_whole():
    cases.check_compiled("cpu", "aot_eager")


def test_numpy_arrays_give_what_torch_tensors_do():
    layer = cases.Layer.of("cpu")
    x, ids, weights = layer.inputs(4)
    arrays = (each.float().numpy().astype(ml_dtypes.bfloat16) for each in (x, layer.gate_up, layer.down))
    y = kg.experts(*arrays, ids.numpy(), weights.numpy())
    assert np.array_equal(y.astype(np.float32), layer(x, ids, weights).float())


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_weights_mean_what_they_do_in_transformers(kind):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_local_experts": 4}
    config = transformers.AutoConfig.for_model(kind, **sizes, experts_implementation="eager")
    modeling = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    module = (modeling.GptOssExperts if kind == "gpt_oss" else modeling.MixtralExperts)(config).requires_grad_(False)
    for parameter in module.parameters():
        parameter.normal_()  # which takes some sums past gpt-oss's limit
    x, (weights, ids) = torch.randn(9, 16), torch.rand(9, 4).topk(2)
    stacks, keywords = (module.gate_up_proj, module.down_proj), {}
    if kind == "gpt_oss":
        stacks, gate = (each.mT for each in stacks), kg.Gate(interleaved=True, limit=7, up_offset=1, slope=1.702)
        keywords = {"gate": gate, "gate_up_bias": module.gate_up_proj_bias, "down_bias": module.down_proj_bias}
    y = kg.experts(x, *stacks, ids, weights, **keywords)
    torch.testing.assert_close(y, module(x, ids, weights), rtol=1e-4, atol=1e-3)


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"ends": torch.tensor([3, 2, 5])}, InputError, r"ends\[1\] is 2"),
        ({"ends": torch.tensor([-1, 2, 5])}, InputError, r"ends\[0\] is -1"),
        ({"ends": torch.tensor([1, 2, 6])}, InputError, r"ends\[2\] is 6"),
        ({"ends": torch.tensor([0, 1, 2, 5])}, InputError, "one end for each of the 3 groups"),
        ({"ends": torch.tensor([1.0, 2, 5])}, InputTypeError, "int32 or int64"),
        ({"ends": [1, 2, 5]}, InputTypeError, "ends must be a torch"),
        ({"w": zeros(3, 16, 8)}, InputError, r"pass w\.mT"),
        ({"w": zeros(8, 16)}, InputError, "must be a stack"),
        ({"w": zeros(1025, 1, 16)}, UnsupportedError, "limit of 1,024"),
        ({"w": zeros(3, 8, 16).requires_grad_()}, UnsupportedError, "w requires grad, .* no backward pass"),
        ({"x": zeros(1, 5, 16)}, InputError, "two dimensions"),
        ({"scale_b": zeros(3)}, InputError, r"scale_b\[:, None\]"),
        ({"scale_b": zeros(3, 1, 2)}, InputError, r"kg\.quant"),
        ({"scale_a": zeros(5, 2)}, InputError, "one for each of the 5 rows"),
        ({"bias": zeros(5, 8)}, InputError, "does not broadcast"),
        ({"out": zeros(8, 5)}, InputError, "out has shape"),
    ],
)
def test_a_bad_product_is_refused_and_writes_nothing(changes, error, words):
    call = {"x": zeros(5, 16), "w": zeros(3, 8, 16), "ends": torch.tensor([1, 2, 5]), "out": zeros(5, 8) + 1}
    with pytest.raises(error, match=words):
        kg.grouped_linear(**call | changes)
    assert call["out"].all()


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"expert_ids": torch.tensor([[0, 1], [2, -1]])}, InputError, r"expert_ids\[1, 1\] is -1"),
        ({"expert_ids": torch.tensor([0, 1])}, InputError, "expert_ids has shape"),
        ({"routing_weights": zeros(2, 3)}, InputError, "routing_weights has shape"),
        ({"routing_weights": zeros(2, 2).requires_grad_()}, UnsupportedError, "routing_weights requires grad"),
        ({"gate_up": zeros(3, 16, 8)}, InputError, r"gate_up\.mT"),
        ({"gate_up": zeros(3, 4, 16)}, InputError, "gate=None"),
        ({"down": zeros(3, 4, 16)}, InputError, r"down\.mT"),
        ({"down": zeros(2, 16, 4)}, InputError, "3 experts, but down holds 2"),
        ({"x": zeros(2, 16).float(), "out": None}, InputTypeError, "float32 but gate_up is bfloat16"),
        ({"out": zeros(2, 16).float()}, InputTypeError, "type of x"),
        ({"gate": "swiglu"}, InputTypeError, "kirigemm.Gate"),
        ({"gate": kg.Gate(limit=float("nan"))}, InputError, "limit must be positive"),
        ({"gate": cases.GPT_OSS, "activation": "gelu"}, InputError, "belongs to SiLU"),
        ({"quantize_activations": True}, InputError, "needs FP8 weights .* groups of 128"),
        ({"down_bias": zeros(3, 4)}, InputError, "down_bias of shape"),
    ],
)
def test_a_bad_layer_is_refused_and_writes_nothing(changes, error, words):
    call = {"x": zeros(2, 16), "gate_up": zeros(3, 8, 16), "down": zeros(3, 16, 4), "out": zeros(2, 16) + 1}
    call |= {"expert_ids": torch.tensor([[0, 1], [2, 3]]), "routing_weights": zeros(2, 2)}
    with pytest.raises(error, match=words):
        kg.experts(**call | changes)
    assert call["out"].all()


def test_a_result_cannot_overwrite_x():
    layer = cases.Layer.of("cpu")
    x, ids, weights = layer.inputs(3)
    with pytest.raises(InputError, match="out overlaps x"):
        layer(x, ids, weights, out=x)
