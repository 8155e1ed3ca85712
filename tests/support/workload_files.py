"""Small workload files, and the public samples that may lie beside the checkout."""

import json
from pathlib import Path

import pytest

from kirigemm.workloads import read

_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}


def public(name: str) -> Path:
    if not (_DATA / name).exists():
        pytest.skip(f"the public sample {name} is absent")
    return _DATA / name


def saved(folder: Path, content, name: str = "workload") -> Path:
    """Bytes and text as they are, and anything else as JSON. The name has no suffix to give the format away."""
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


def sizes(path: Path, **options) -> list[tuple[int, int, int, int]]:
    """M, N, K and the call count of each GEMM."""
    return [(*gemm[:3], count) for gemm, count in read(path, **options).counts.items()]
