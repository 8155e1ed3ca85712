"""`from_pretrained` builds a transformers model with no weights, and has `_filling` stream them in."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch

from kirigemm.checkpoint.source import _json_object
from kirigemm.errors import FormatError, InputError, InputTypeError, UnavailableError, UnsupportedError
from kirigemm.problem import _flag
from kirigemm.torch import _configs, _files
from kirigemm.torch._accelerate import accelerate
from kirigemm.torch._format import TYPES


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    device: Any = None,
    *,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    compress: bool = False,
    progress: bool = True,
    precompile: bool = True,
) -> Any:
    """Loads a Hugging Face checkpoint, dense or quantised, as a transformers model that runs on kirigemm's kernels.

    `device` is by default the current GPU, or else the CPU, and `dtype` is the checkpoint's. `compress` and
    `precompile` are those of `accelerate`. No code that comes with a checkpoint is ever run.
    """
    for name, value in {"compress": compress, "progress": progress, "precompile": precompile}.items():
        _flag(name, value)
    if dtype is not None and dtype not in TYPES:
        raise InputTypeError(f"dtype must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}.")
    device = _device(device)
    import transformers

    from kirigemm.torch._filling import fill

    folder = _folder(name_or_folder, revision)
    quantization = _configs.read(folder)
    entries = _files.entries_of(_files.tensors_of(folder), quantization is not None)
    kind, config = _architecture(folder)
    saved = (_files.FLOATS.get(entry.parts["weight"].dtype) for entry in entries if not entry.quantized)
    dtype = next(each for each in (dtype, config.dtype, *saved, torch.bfloat16) if each in TYPES)
    config.name_or_path = str(name_or_folder)
    for each in _with_parts(config):
        each.dtype = dtype
        for key in ("quantization_config", "compression_config"):
            vars(each).pop(key, None)
    # A config.json can name kernels on the Hub for these, which transformers would fetch and run.
    config._attn_implementation, config._experts_implementation = attn_implementation, None

    with torch.inference_mode(False), torch.no_grad():
        with contextlib.ExitStack() as stack:
            for context in kind.get_init_context(dtype, False, False, False):
                stack.enter_context(context)
            model = kind(config)
        fill(model, entries, quantization, device, dtype, progress)
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    accelerate(model.eval(), compress=compress, precompile=precompile)
    return model


def _device(asked: Any) -> torch.device:
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if asked is None else asked)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {asked!r}.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UnavailableError(f"Cannot load onto {device}: torch finds {torch.cuda.device_count()} GPUs.")
    return device


def _folder(name: str | os.PathLike[str], revision: str | None) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise InputTypeError(f"The first argument must be a model's name or its folder, not {type(name).__name__}.")
    folder = Path(name).expanduser()
    if isinstance(name, str) and not folder.exists():
        from huggingface_hub import snapshot_download

        try:
            wanted = ["*.json", "model*.safetensors"]
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"))
        except (OSError, ValueError) as error:
            raise InputError(
                f"{name!r} is not a folder, and the Hub did not give a model of that name. {error}"
            ) from error
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} is not a folder with a config.json.")
    if (folder / "adapter_config.json").exists():  # which transformers would apply
        raise UnsupportedError(
            f"{folder} holds an adapter as well as a model. Move the adapter_* files to a folder of their own, and "
            "load that with peft.PeftModel.from_pretrained(model, folder)."
        )
    return folder


def _architecture(folder: Path) -> tuple[Any, Any]:
    """Returns transformers' own class for the checkpoint, and its config."""
    import transformers

    stated = _json_object(folder / "config.json")
    if stated.get("model_type") not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {transformers.__version__} has no model of the type {stated.get('model_type')!r}."
            + " The checkpoint brings code of its own, which is never run." * ("auto_map" in stated)
        )
    config = transformers.CONFIG_MAPPING[stated["model_type"]].from_pretrained(folder)
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind, config
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise FormatError(f"transformers has none of the architectures in {folder}: {config.architectures}.")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config


def _with_parts(config: Any) -> list[Any]:
    parts = filter(None, (getattr(config, name, None) for name in config.sub_configs))
    return [config, *(each for part in parts for each in _with_parts(part))]
