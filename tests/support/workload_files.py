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

KINDS = """name,m,n,k,batch,dtype,w_dtype,out_dtype,x_layout,w_layout,bias,scale_block,count
plain,16,64,128,1,bf16,,,,,,,3
biased,3,50,33,1,fp16,,,mk,kn,true,,2
gradient,48,64,40,1,bf16,,,km,kn,,,1
widened,16,64,128,1,bf16,,fp32,,,,,1
heads,24,32,64,4,bf16,,,mk,kn,,,5
single,16,32,64,1,fp32,,,,,true,,1
tensor,16,32,64,1,tf32,,,km,nk,,,1
low,32,64,128,1,fp8,,,,,true,,4
mixed,32,64,128,1,e5m2,e4m3,e4m3,mk,kn,,,1
exact,32,64,128,1,int8,,,,,,,1
requantized,5,64,128,1,int8,,int8,,,true,,1
blocks,16,128,256,1,fp8,,,,,,128,1
awq,16,64,128,1,fp16,awq,,,,,,1
"""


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
