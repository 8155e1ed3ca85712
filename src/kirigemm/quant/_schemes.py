"""A scheme says what a checkpoint calls its tensors and how it fills them, as its quantization_config tells."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kirigemm.dtypes import BF16, E2M1, E4M3, E8M0, FP16, FP32, INT4, INT8
from kirigemm.errors import FormatError, UnsupportedError
from kirigemm.formats.quantized import Encoding
from kirigemm.quant._storage import Storage

Config = Mapping[str, Any]
Types = Mapping[str, str]  # the type of each tensor, by its name

_FLOATS = {dtype.array_name: dtype for dtype in (BF16, FP16, FP32)}
_FP8 = {E4M3.array_name: E4M3}
_POWERS = {"uint8": E8M0, E8M0.array_name: E8M0}
_FP4_PAIRS = {"uint8": E2M1}
# These say how a layer's inputs and outputs are treated, and do not change its weight.
_OF_THE_LAYER = (
    *("bias", "activation_scale", "input_scale", "input_zero_point", "input_global_scale"),
    *("output_scale", "output_zero_point", "k_scale", "v_scale"),
)


class Scheme(NamedTuple):
    """Describes the tensors of one layer. A name is empty where the format has no such tensor."""

    title: str
    codes: Storage
    scales: Storage
    group_columns: int = 0  # 0 stands for a whole row
    group_rows: int = 1
    per_tensor: bool = False  # there is one scale, and at most one zero point
    zeros: Storage | None = None
    symmetric: bool = True  # zero points that the file holds all the same must be the usual one
    factor: str = ""  # one number that applies to every weight
    factor_divides: bool = False
    group_index: str = ""  # each column's group
    sizes: str = ""  # holds n and k
    in_blocks: bool = False  # the codes have a last dimension for the bytes of a group
    optional: tuple[str, ...] = ()  # which of the tensors above may be missing
    aside: tuple[str, ...] = _OF_THE_LAYER

    @property
    def names(self) -> tuple[str, ...]:
        """Lists the tensors that make up the weight."""
        zeros = self.zeros.name if self.zeros else ""
        return tuple(
            filter(None, (self.codes.name, self.scales.name, zeros, self.factor, self.group_index, self.sizes))
        )


def schemes_of(config: Config, types: Types) -> list[Scheme]:
    """Gives the schemes that a layer of this checkpoint may have. One that mixes formats has several."""
    if config.get("rotation"):  # GPTQModel's, which also rotates some layers' inputs as the model runs
        raise UnsupportedError(f"The rotation {config['rotation']!r} of this checkpoint's weights is not supported.")
    # ModelOpt's own file names no method, and not always its producer.
    is_nested = "quant_algo" in _section(config, "quantization")
    from_modelopt = is_nested or _section(config, "producer").get("name") == "modelopt"
    method = config.get("quant_method", "modelopt" if from_modelopt else None)
    return _METHODS[_choice("quant_method", method, tuple(_METHODS))](config, types)


def _fp8(config: Config, types: Types) -> list[Scheme]:
    if "weight_scale_2" in types and config.get("quant_algo"):  # ModelOpt has made NVFP4 of some of the layers
        return _modelopt(config, types)
    # GPTQModel writes the same tensors with scales that divide, and only this key tells.
    _choice("weight_scale_semantics", config.get("weight_scale_semantics") or "multiplier", ("multiplier",))
    name = next((name for name in ("weight_scale", "scale") if name in types), "weight_scale_inv")
    if types.get("weight") in ("int8", "float4_e2m1fn_x2"):  # the experts of DeepSeek-V4
        codes = Storage("weight", {"int8": E2M1, "float4_e2m1fn_x2": E2M1}, 2)
        return [Scheme("FP4 in an fp8 checkpoint", codes, Storage(name, _POWERS), 32)]
    # Without the key, transformers' files have blocks, and the older ones that say weight_scale have none.
    block = config.get("weight_block_size", None if name == "weight_scale" else (128, 128))
    scheme = Scheme("fp8", Storage("weight", _FP8), Storage(name, _FLOATS | _POWERS), per_tensor=block is None)
    return [scheme if block is None else _in_blocks(scheme, "weight_block_size", block)]


def _gptq(config: Config, types: Types) -> list[Scheme]:
    stated = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format") or config.get("format")
    version = _choice("checkpoint_format", stated or "gptq", ("gptq", "gptq_v2"))
    codes = _unsigned("qweight", _choice("bits", config.get("bits"), (4, 8)))._replace(transposed=True)
    zeros = codes._replace(name="qzeros", along_n=True, offset=codes.offset + (version == "gptq"))
    scheme = Scheme(version, codes, Storage("scales", _FLOATS, transposed=True), _group(config), zeros=zeros)
    optional = () if _flag(config, "desc_act", False) else ("g_idx",)
    return [scheme._replace(symmetric=_flag(config, "sym", True), group_index="g_idx", optional=optional)]


def _awq(config: Config, types: Types) -> list[Scheme]:
    _choice("version", config.get("version") or config.get("format") or "gemm", ("gemm",))
    if config.get("backend") == "llm-awq":
        raise UnsupportedError("The backend 'llm-awq' packs its weights in an order that is not supported.")
    codes = _unsigned("qweight", _choice("bits", config.get("bits"), (4,)))
    codes = codes._replace(along_n=True, transposed=True, interleaved=True)
    scales, zeros = Storage("scales", _FLOATS, transposed=True), codes._replace(name="qzeros")
    return [Scheme("awq", codes, scales, _group(config), zeros=zeros, symmetric=False)]


def _gpt_oss(config: Config, types: Types) -> list[Scheme]:
    prefix = next((name.removesuffix("blocks") for name in types if name.endswith("blocks")), "")
    codes, scales = Storage(f"{prefix}blocks", _FP4_PAIRS, 2), Storage(f"{prefix}scales", _POWERS)
    return [Scheme("mxfp4", codes, scales, 32, in_blocks=True, aside=(f"{prefix}bias",))]


def _modelopt(config: Config, types: Types) -> list[Scheme]:
    config = _section(config, "quantization") or config
    layers = _section(config, "quantized_layers") if config.get("quant_algo") == "MIXED_PRECISION" else {}
    schemes = [_modelopt_layer(_section(layers, name)) for name in layers] or [_modelopt_layer(config)]
    return list({scheme.title: scheme for scheme in schemes}.values())


def _modelopt_layer(config: Config) -> Scheme:
    algorithm = _choice("quant_algo", config.get("quant_algo"), ("nvfp4", "fp8", "fp8_per_channel_per_token"))
    title = f"ModelOpt's {algorithm.upper()}"
    if algorithm != "nvfp4":
        return Scheme(title, Storage("weight", _FP8), Storage("weight_scale", _FLOATS), per_tensor=algorithm == "fp8")
    columns = _choice("group_size", config.get("group_size") or 16, (16,))
    codes, scales = Storage("weight", _FP4_PAIRS, 2), Storage("weight_scale", _FP8)
    return Scheme(title, codes, scales, columns, factor="weight_scale_2")


def _compressed_tensors(config: Config, types: Types) -> list[Scheme]:
    if _section(config, "sparsity_config").get("format", "dense") != "dense":
        raise UnsupportedError("A compressed-tensors file with a sparsity_config is not supported.")
    if any(_section(config, "transform_config").values()):
        raise UnsupportedError("The transform_config rotates this checkpoint's weights, which is not supported.")
    named = _section(config, "config_groups")
    groups = [group for name in named if _section(group := _section(named, name), "weights")]
    if not groups:
        raise FormatError("The quantization_config has no config_groups that quantise weights.")
    schemes: list[Scheme] = []
    for group in groups:
        with contextlib.suppress(UnsupportedError):  # it may be another layer's
            schemes.append(_compressed_group(group, config, types))
    return schemes or [_compressed_group(groups[0], config, types)]


def _compressed_group(group: Config, config: Config, types: Types) -> Scheme:
    weights = group["weights"]
    formats = ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")
    format = _choice("format", group.get("format") or config.get("format"), [f"{f}-quantized" for f in formats])
    kinds = ("int",) if format in ("pack-quantized", "int-quantized") else ("float",)
    kind = _choice("type", weights.get("type", "int"), ("int", "float") if format == "naive-quantized" else kinds)
    bits = _choice(
        "num_bits", weights.get("num_bits", 8), (4, 8) if kind == "int" else (4,) if "fp4" in format else (8,)
    )
    scale_types = _POWERS if format.startswith("mx") else _FP8 if format.startswith("nv") else _FLOATS
    if format == "pack-quantized":
        codes = _unsigned("weight_packed", bits)
    elif "fp4" in format:
        codes = Storage("weight_packed", _FP4_PAIRS, 2)
    else:
        codes = Storage("weight", {"int8": INT8} if kind == "int" else _FP8)

    if format == "pack-quantized" and types.get("weight_zero_point") != "int8":
        zeros = codes._replace(name="weight_zero_point", along_n=True)
    else:
        offset = 8 if INT4 in codes.types.values() else 0
        zeros = Storage("weight_zero_point", {"int8": INT8} if kind == "int" else _FP8, offset=offset)
    symmetric = _flag(weights, "symmetric", True)
    if not symmetric and kind == "float":
        raise UnsupportedError("Only integer weights can have zero points, but this config is not symmetric.")
    optional = (
        *[zeros.name] * symmetric,
        *["weight_g_idx"] * (weights.get("actorder") not in (True, "group", "dynamic")),
        *["weight_shape"] * (format != "pack-quantized"),
    )
    scheme = Scheme(format, codes, Storage("weight_scale", scale_types), zeros=zeros, symmetric=symmetric)
    scheme = scheme._replace(group_index="weight_g_idx", sizes="weight_shape", optional=optional)
    if format.startswith("nv"):
        scheme = scheme._replace(factor="weight_global_scale", factor_divides=True)

    implied = {None: "tensor", -1: "channel"}.get(weights.get("group_size"), "group")
    strategies = ("tensor", "channel", "group", "block", *["tensor_group"] * bool(scheme.factor))
    strategy = _choice("strategy", weights.get("strategy") or implied, strategies)
    if strategy == "block":
        return _in_blocks(scheme, "block_structure", weights.get("block_structure"))
    return scheme._replace(group_columns=_group(weights) if "group" in strategy else 0, per_tensor=strategy == "tensor")


_METHODS: dict[str, Callable[[Config, Types], list[Scheme]]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": _gpt_oss,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
}


def standard_config(encoding: Encoding) -> dict[str, Any]:
    """Gives the quantization_config under which other tools read a matrix that came from no checkpoint."""
    if encoding.group_rows > 1:
        block = [encoding.group_rows, encoding.group_columns]
        return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    integer = encoding.code in (INT4, INT8)
    weights = {
        "num_bits": encoding.code.bits,
        "type": "int" if integer else "float",
        "symmetric": not encoding.zero_points,
        "strategy": "tensor_group" if encoding.row_factors else "group" if encoding.group_columns else "channel",
        "group_size": encoding.group_columns or None,
        "dynamic": False,
    }
    format = "pack-quantized" if integer else "mxfp8-quantized" if encoding.scale is E8M0 else "float-quantized"
    if encoding.code is E2M1:
        format = "nvfp4-pack-quantized" if encoding.row_factors else "mxfp4-pack-quantized"
    if encoding.scale.bits == 8:
        weights["scale_dtype"] = "torch.uint8" if encoding.scale is E8M0 else "torch.float8_e4m3fn"
    group = {"targets": ["Linear"], "weights": weights, "format": format}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": [],
    }


def _unsigned(name: str, bits: int) -> Storage:
    """Describes unsigned integers packed into 32 bits. In memory, those of 8 bits are in two's complement."""
    return Storage(name, {"int32": INT4 if bits == 4 else INT8}, 32 // bits, offset=128 * (bits == 8))


def _in_blocks(scheme: Scheme, key: str, block: object) -> Scheme:
    known = [f"1x{columns}" for columns in (32, 64, 128)] + ["128x128"] * (E4M3 in scheme.codes.types.values())
    spelt = "x".join(map(str, block)) if isinstance(block, list | tuple) else block
    rows, columns = map(int, _choice(key, spelt, known).split("x"))
    return scheme._replace(group_rows=rows, group_columns=columns)


def _group(config: Config) -> int:
    size = config.get("group_size")
    if type(size) is not int or (size < 1 and size != -1):
        raise FormatError(f"The quantization_config's group_size must be -1 or a positive integer, not {size!r}.")
    return max(size, 0)


def _flag(config: Config, key: str, default: bool) -> bool:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, bool):
        raise FormatError(f"The quantization_config's {key} must be true or false, not {value!r}.")
    return value


def _section(config: Config, key: str) -> Config:
    section = config.get(key) or {}
    if not isinstance(section, Mapping):
        raise FormatError(f"The quantization_config's {key} must be a dictionary, not {section!r}.")
    return section


def _choice(key: str, value: object, known: Sequence[Any]) -> Any:
    found = value.lower() if isinstance(value, str) else value
    if found not in known:
        stated = f"has no {key}" if value is None else f"has the {key} {value!r}, which is not supported"
        raise UnsupportedError(f"The quantization_config {stated}. These are read: {', '.join(map(str, known))}.")
    return known[known.index(found)]
