"""Makes `save_pretrained` write a model's quantised weights as a standard checkpoint.

transformers asks a model's `hf_quantizer` for the state to save, before it writes anything. A weight for which no
standard has a quantised form is written dense, with its rounded values, so that no other tool leaves it random.
"""

import copy
import operator
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers.base import HfQuantizer

from kirigemm.arithmetic import ceil_div
from kirigemm.quant import QuantizedMatrix, _cutting
from kirigemm.quant._schemes import standard_config
from kirigemm.torch import _configs, _fp8, _names
from kirigemm.torch._configs import COMPRESSED_TENSORS, Config
from kirigemm.torch._experts import is_llama4, is_transposed
from kirigemm.torch._frozen import frozen_weights
from kirigemm.torch._layers import is_conv1d
from kirigemm.torch._stand_ins import SavedPart
from kirigemm.torch._survey import survey


class _Written(NamedTuple):
    """Holds a weight's tensors by their names in the file, and the names that a config may know its layers by."""

    tensors: dict[str, Tensor]
    names: tuple[str, ...]
    config: Config


class Writer(HfQuantizer):
    """A writer stands in a model's `hf_quantizer`, and only saves."""

    is_trainable = is_compileable = True

    def __init__(self, model: Any) -> None:
        self.quantization_config: Any = getattr(model.config, "quantization_config", None)
        self.pre_quantized = False
        self._conversions: list[Any] | None = None

    def is_serializable(self, *arguments: Any, **keywords: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *arguments: Any, **keywords: Any) -> tuple[Any, dict[str, str]]:
        # `save_pretrained` does not pass on its own `state_dict` argument, and replaces it with what this returns.
        given = sys._getframe(1).f_locals.get("state_dict")
        if getattr(model, "_hf_peft_config_loaded", False):  # so only the adapters are saved
            return given, {}
        state = model.state_dict() if given is None else given
        for part in state.values():
            if isinstance(part, SavedPart):
                part.data_ptr()  # which says why not
        if self._conversions is None:
            self._conversions = _conversions_of(model)
            _unshare_config(model)
        written = dict(_Weights(model, self._conversions).written(state))
        is_compressed_tensors = any(each.config["quant_method"] == COMPRESSED_TENSORS for each in written.values())
        apart = is_compressed_tensors and any(map(is_llama4, model.modules()))
        conversions = self._conversions + _names.llama4_experts() * apart
        dense = remove_tied_weights_from_state_dict({key: state[key] for key in state if key not in written}, model)
        dense = _reverted(model, conversions, dense)

        if written:
            theirs = {name for name, module in model.named_modules() if _fp8.is_theirs(module)}
            left = [layer.key for layer in survey(model) if layer.key not in written and layer.multiplies]
            left += [name for name, tensor in dense.items() if name.endswith(".weight") and tensor.ndim > 1]
            names = [name for name in dict.fromkeys(key.rpartition(".")[0] for key in left) if name not in theirs]
            config = _configs.of_model({each.names: each.config for each in written.values()}, names)
            dense |= (cache_scales := getattr(model, "_cache_scales", {}))
            if is_compressed_tensors and not cache_scales:
                config["kv_cache_scheme"] = None
            model.config.quantization_config = config
        elif not any(map(_fp8.is_theirs, model.modules())):
            vars(model.config).pop("quantization_config", None)
        if any(key in frozen_weights(model) for key in model.get_expanded_tied_weights_keys(all_submodels=True)):
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model._weight_conversions = []  # since every name is the file's already
        return dense | {name: tensor for each in written.values() for name, tensor in each.tensors.items()}, {}


def install_writer(model: nn.Module) -> None:
    """Gives a writer to each transformers model within this one, unless another tool has quantised layers there."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            other = getattr(module, "hf_quantizer", None)
            if other is None or type(other).__name__ == "FineGrainedFP8HfQuantizer":
                module.hf_quantizer = Writer(module)  # type: ignore[assignment]


def remove_writer(model: nn.Module) -> None:
    """Lets a model that is dense again save as any other does."""
    for module in model.modules():
        writer = getattr(module, "hf_quantizer", None)
        if isinstance(writer, Writer) and not any(map(_fp8.is_theirs, module.modules())):
            for name in ("hf_quantizer", "is_quantized", "quantization_method"):
                vars(module).pop(name, None)
            vars(module.config).pop("quantization_config", None)
            if writer._conversions is not None:
                vars(module)["_weight_conversions"] = writer._conversions


def _unshare_config(model: Any) -> None:
    """Saving changes the config, and a dense model with the same one would then be saved as if it were quantised."""
    shared, own = model.config, copy.copy(model.config)
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own


def _conversions_of(model: Any) -> list[Any]:
    known = getattr(model, "_weight_conversions", None)
    if known is not None:
        return list(known)
    return [
        each for each in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(each, PrefixChange)
    ]


def _reverted(model: Any, conversions: list[Any], state: dict[str, Tensor]) -> dict[str, Tensor]:
    model = copy.copy(model)
    model._weight_conversions = conversions
    # Some conversions ask for a weight's shape, and a frozen one is no parameter.
    model.get_parameter = lambda key: operator.attrgetter(key)(model)
    return dict(revert_weight_conversion(model, state))


class _Weights:
    """Writes each quantised weight of a model in the form that a standard has for it."""

    def __init__(self, model: Any, conversions: list[Any]) -> None:
        self.model, self.weights = model, frozen_weights(model)
        self.conversions = conversions + _names.llama4_experts() * any(map(is_llama4, model.modules()))
        self.to_model = _names.Names(self.conversions)
        self.to_file = _names.Names([each.reverse_transform() for each in self.conversions[::-1]])

    def written(self, state: dict[str, Tensor]) -> Iterator[tuple[str, _Written]]:
        """Passes over a weight for which the state has other values than the model's, or none."""
        for key, (module, attribute) in self.weights.items():
            matrix = module._frozen(attribute).matrix
            source = getattr(state.get(key), "source", None)
            if source is None or source.matrix.data is not matrix.data:
                continue
            if not isinstance(matrix, QuantizedMatrix) or not (config := _configs.of_matrix(matrix)):
                continue
            method, group, k = config.get("quant_method"), matrix.encoding.group_columns, matrix.shape[-1]
            if method == COMPRESSED_TENSORS and group and k % group and matrix.encoding.group_rows == 1:
                continue  # compressed-tensors refuses a partial group
            if method == "fp8" and _is_misread(matrix, config):
                continue
            place = self.to_file.place(key, reverse=True)
            if attribute != "weight":
                found = self._stack(key, module, matrix, config, place)
            elif place.converter is None and (method in ("gptq", "awq") or not is_conv1d(module)):
                names = tuple(dict.fromkeys(name.removesuffix(".weight") for name in (key, place.key)))
                found = _Written(_named(place.key.removesuffix("weight"), matrix), names, config)
            else:
                continue
            if found is not None:
                yield key, found

    def _stack(self, key: str, module: Any, matrix: QuantizedMatrix, config: Config, place: Any) -> _Written | None:
        method = config.get("quant_method")
        if place.converter is not None:
            return None if is_llama4(module) and method == "fp8" else self._apart(key, module, matrix, config)
        if method == "mxfp4":
            return _Written(_named(key + "_", matrix), (key,), config)
        only_experts = all(attribute != "weight" for _, attribute in self.weights.values())
        if only_experts and is_transposed(module) and config.get("format") == "mxfp4-pack-quantized":  # as gpt-oss has
            tensors = _named("", matrix)
            blocks = tensors["weight_packed"].reshape(*tensors["weight_scale"].shape, -1)
            named = {key + "_blocks": blocks, key + "_scales": tensors["weight_scale"]}
            return _Written(named, (key,), {"quant_method": "mxfp4"})
        return None

    def _apart(self, key: str, module: Any, matrix: QuantizedMatrix, config: Config) -> _Written | None:
        """Writes a matrix for each expert, or two for its gate and its up."""
        shape = getattr(module, key.rpartition(".")[2]).shape
        names = list(_reverted(self.model, self.conversions, {key: torch.empty(shape, device="meta")}))
        places = [self.to_model.place(name) for name in names]
        if not places[0].stacks_experts:
            return None
        patterns, pieces = places[0].converter.source_patterns, matrix.split()
        if len(pieces) != len(patterns):
            rows = matrix.shape[1] // len(patterns)
            if rows % matrix.encoding.group_rows:
                return None
            pieces = tuple(_cutting.rows(matrix, start, start + rows) for start in range(0, matrix.shape[1], rows))
        tensors: dict[str, Tensor] = {}
        for name, place in zip(names, places, strict=True):
            tensors |= _named(
                name.removesuffix("weight"), pieces[patterns.index(place.pattern)][_names.expert_of(name)]
            )
        return _Written(tensors, tuple(name.removesuffix(".weight") for name in names), config)


def _is_misread(matrix: QuantizedMatrix, config: Config) -> bool:
    """Says whether `quantize` made partial FP8 blocks that transformers would take for whole ones of another size.

    Without a GPU it divides each side evenly among the scales, and raises only if it cannot.
    """
    origin = matrix.origins[0]
    block, sides = origin.scheme.group_rows, (origin.rows, matrix.shape[-1])
    if block == 1 or config != standard_config(matrix.encoding._replace(group_rows=block)):
        return False  # it is written as its checkpoint had it
    is_partial = any(side > block and side % block for side in sides)
    return is_partial and not any(side % ceil_div(side, block) for side in sides)


def _named(prefix: str, matrix: QuantizedMatrix) -> dict[str, Tensor]:
    """Returns the tensors on the host, since the GPU may have no room for a second copy of the model."""
    return {prefix + short: tensor.cpu() for short, tensor in matrix.to_checkpoint().tensors.items()}
