"""Small checkpoints, written and read back by safetensors itself."""

import json

import ml_dtypes
import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file
from support.command import kirigemm

TYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "I8": np.int8}
INDEX = "model.safetensors.index.json"
UP = "model.layers.0.mlp.up_proj.weight"
QUERY = "model.layers.0.self_attn.q_proj.weight"
EMBEDDING = "model.embed_tokens.weight"
LLAMA = {EMBEDDING: (20, 8), QUERY: (8, 8), UP: (24, 8), "model.norm.weight": (8,), "lm_head.weight": (20, 8)}


def random_tensors(shapes, dtype="BF16"):
    rng = np.random.default_rng(8)
    return {name: rng.standard_normal(shape).astype(TYPES[dtype]) for name, shape in shapes.items()}


def write_file(path, tensors, metadata=None):
    save_file(tensors, str(path), {"format": "pt"} | (metadata or {}))
    return path


def write_folder(path, tensors, *, shards=1, model_type="llama"):
    path.mkdir()
    (path / "config.json").write_text(json.dumps({"model_type": model_type}))
    if shards == 1:
        write_file(path / "model.safetensors", tensors)
        return path
    files = {name: f"model-{place % shards}.safetensors" for place, name in enumerate(tensors)}
    for file in set(files.values()):
        write_file(path / file, {name: tensors[name] for name in files if files[name] == file})
    (path / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return path


def read(path):
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    entries = [entry for file in files for entry in deserialize(file.read_bytes())]
    return {name: np.frombuffer(t["data"], TYPES[t["dtype"]]).reshape(t["shape"]) for name, t in entries}


def contents(folder):
    """Everything under a folder, hidden entries too."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def prune(source, *options):
    """Prunes into "out" beside the source, and returns the report's entry for each tensor."""
    report = kirigemm("prune", source, source.with_name("out"), "--json", *options).json()
    return {tensor["name"]: tensor for tensor in report["tensors"]}


def refusal(source, *options, target=None):
    """The error of a run that must leave everything beside the source as it was."""
    before = contents(source.parent)
    message = kirigemm("prune", source, target or source.with_name("out"), *options).error()
    assert contents(source.parent) == before
    return message
