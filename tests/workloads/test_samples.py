"""Real files from public projects."""

import pytest
from support.workload_files import public, sizes

from kirigemm.workloads import Gemm, forecast, read

BF16, FP16, FP32 = ("bf16",) * 3, ("fp16",) * 3, ("fp32",) * 3
SAMPLES = {
    "hipblaslt/Qwen3-32B_bench_first13.log": (13, Gemm(1, 1280, 5120, 1, *BF16, w_layout="kn")),
    "hipblaslt/workload.yaml": (2, Gemm(109, 16032, 16384, 1, *BF16)),
    "hipblaslt/mask64-default.yaml": (1, Gemm(128, 128, 128, 1, *FP32, w_layout="kn")),
    "rocblas/onnx_bert_profile.yaml": (36456, Gemm(512, 64, 512, 128, *FP32, "km", "kn")),
    "rocblas/bf16_dlrm2_bench.log": (11, Gemm(1024, 2048, 1, 1, *BF16, w_layout="kn")),
    "tunableop/vllm_results0_excerpt.csv": (8, Gemm(64, 32000, 8192, 1, *FP16)),
    "torch_profiler/bert_small_h100.json.gz": (26, Gemm(141, 512, 512, 1, *BF16, bias=True)),
    "torch_profiler/vllm_decode_cudagraph.json.gz": (1, Gemm(32, 201088, 2880, 1, *BF16)),
    "aiter/a8w8_blockscale_untuned_gemm.csv": (80, Gemm(16, 1536, 7168, 1, "fp8", "fp8", scale_block=128)),
    "aiter/bf16_untuned_batched_gemm.csv": (26, Gemm(1, 1280, 8192, 16)),
    "aiter/qwen3_8b_bf16_tuned_gemm.csv": (10, Gemm(1, 24576, 4096, 1, *BF16)),
    "deepbench/train_gemm.csv": (152, Gemm(16, 2560, 2560, w_layout="kn")),
    "tritonblas/example.json": (6, Gemm(8192, 4096, 12288)),
    "tritonblas/matmul_test_fp8.yaml": (2, Gemm(3840, 4352, 3840, 1, *BF16)),
    "cublaslt/trace.log": (4, Gemm(16, 6144, 4096, 1, *BF16, bias=True)),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_gives_its_calls_and_all_reach_the_forecast(name):
    workload = read(public(f"shape-files/{name}"))
    assert (sum(workload.counts.values()), next(iter(workload.counts))) == SAMPLES[name]
    result = forecast(workload, ["h200", "mi300x"])
    assert sum(row.count for row in result.gemms if row.latency_us) == 2 * SAMPLES[name][0]


def test_bert_is_counted_once_however_its_operators_nest():
    assert sorted(sizes(public("shape-files/torch_profiler/bert_small_h100.json.gz"))) == [
        (141, 512, 512, 17), (141, 512, 2048, 4), (141, 2048, 512, 4), (141, 30522, 512, 1)
    ]  # fmt: skip


def test_graph_replay_is_warned_of():
    assert "Graph replay hides" in read(public("shape-files/torch_profiler/vllm_decode_cudagraph.json.gz")).notes[0]


def test_the_cublaslt_trace_keeps_types_bias_and_layout():
    assert read(public("shape-files/cublaslt/trace.log")).counts == {
        Gemm(16, 6144, 4096, 1, *BF16, bias=True): 2,
        Gemm(197, 3072, 768, 1, *FP16, bias=True): 1,
        Gemm(48, 1024, 512, 1, *BF16, w_layout="kn"): 1,
    }
