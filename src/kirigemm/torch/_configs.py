"""Reads a checkpoint's quantization_config for one layer, and writes one for a whole model."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kirigemm.checkpoint.source import _json_object
from kirigemm.dispatch.matrices import takes_fp8
from kirigemm.errors import UnsupportedError
from kirigemm.quant import QuantizedMatrix
from kirigemm.quant._schemes import _section, schemes_of

Config = dict[str, Any]
COMPRESSED_TENSORS = "compressed-tensors"


def read(folder: Path) -> Config | None:
    """Returns the checkpoint's quantization_config if it has one, and refuses one that cannot be read."""
    whole, modelopt = _json_object(folder / "config.json"), folder / "hf_quant_config.json"
    places = ((whole, "quantization_config"), (_section(whole, "text_config"), "quantization_config"))
    config = next(filter(None, (_section(*place) for place in (*places, (whole, "compression_config")))), {})
    if modelopt.exists() and config.get("quant_method", "modelopt") == "modelopt":
        section = _section(_json_object(modelopt), "quantization")
        config = {**config, "quant_method": "modelopt", "ignore": section.get("exclude_modules", []), **section}
    if not config or _rounds_no_weight(config):
        return None
    schemes_of(config, {})
    return dict(config)


def _rounds_no_weight(config: Mapping[str, Any]) -> bool:
    """Says whether the config only describes a cache's scales, or weights that are stored dense with their zeros."""
    if config.get("quant_method") == "modelopt":
        return config.get("quant_algo", "") is None
    changes = _section(config, "config_groups") or any(_section(config, "transform_config").values())
    is_dense = _section(config, "sparsity_config").get("format", "dense") == "dense"
    return config.get("quant_method") == COMPRESSED_TENSORS and is_dense and not changes


def of_layer(config: Config, *names: str) -> Config:
    """Returns the config with only what applies to one layer, which the file and the model may name differently."""
    for pattern, changes in _section(config, "dynamic").items():  # GPTQ's
        if not pattern.startswith("-:") and any(re.match(pattern.removeprefix("+:"), name) for name in names):
            return config | dict(changes)
    if config.get("quant_method") != COMPRESSED_TENSORS:
        return config
    groups = {key: group for key, group in config["config_groups"].items() if group.get("weights")}
    for matches in (
        lambda target: target in names,
        lambda target: target.startswith("re:") and any(re.match(target[3:], name) for name in names),
        lambda target: target == "Linear",
    ):
        if own := {key: group for key, group in groups.items() if any(map(matches, group.get("targets") or ()))}:
            groups = own
            break
    return config | {"config_groups": groups, "ignore": []}


def of_matrix(matrix: QuantizedMatrix) -> Config:
    config: Config = json.loads(matrix.origins[0].config_json) if matrix.origins else {}
    return config


def rounds_inputs(matrix: QuantizedMatrix) -> bool:
    """Says whether the matrix's checkpoint has FP8 activations, and the kernels can take them."""
    if not takes_fp8(matrix.encoding) or not (config := of_matrix(matrix)):
        return False
    if config.get("quant_method") != COMPRESSED_TENSORS:
        return True  # the other methods have no FP8 weights without them
    inputs = [group.get("input_activations") or {} for group in config["config_groups"].values()]
    return all((each.get("type"), each.get("num_bits")) == ("float", 8) for each in inputs)


def of_model(layers: Mapping[tuple[str, ...], Config], left: list[str]) -> Config:
    """Joins the configs of the layers, which are keyed by all their names. `left` names those that are dense."""
    (first_names, first), *_ = layers.items()
    method, lists = first.get("quant_method"), ("modules_to_not_convert", "ignored_layers")
    for names, config in layers.items():
        differs = config | dict.fromkeys(lists) != first | dict.fromkeys(lists)
        if config.get("quant_method") != method or (differs and method != COMPRESSED_TENSORS):
            raise UnsupportedError(
                f"No standard checkpoint holds the formats of both {first_names[0]!r} ({method}) and {names[0]!r} "
                f"({config.get('quant_method')}). kirigemm.torch.save takes any mix."
            )
    if method in ("fp8", "mxfp4"):
        return first | dict.fromkeys(lists if method == "fp8" else lists[:1], left)
    if method != COMPRESSED_TENSORS:
        return first
    targets: dict[str, list[str]] = {}
    for names, config in layers.items():
        group, *others = config["config_groups"].values()
        if others:
            raise UnsupportedError(f"The quantization_config did not say which of its groups {names[0]!r} is in.")
        group = group | {"format": group.get("format") or config["format"], "targets": []}
        targets.setdefault(json.dumps(group), []).extend(names)
    groups = [json.loads(group) | {"targets": names} for group, names in targets.items()]
    # transformers reads experts by the first group.
    groups.sort(key=lambda group: (-sum(".experts." in name for name in group["targets"]), -len(group["targets"])))
    groups[0]["targets"] = ["Linear"]  # a layer's own name counts for more than its class
    formats = {group["format"] for group in groups}
    return first | {
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": left,
    }
