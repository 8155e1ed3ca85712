"""The copy that misaligned and transposed operands pass through, and products that need it. Needs an NVIDIA card.

python benchmarks/staging.py [copies] [products]
"""

import argparse
import functools
from concurrent.futures import ThreadPoolExecutor

import torch

import kirigemm as kg
from kirigemm import dtypes
from kirigemm.bench import operands, timing
from kirigemm.bind import bind
from kirigemm.kernels import staging
from kirigemm.kernels.staging import Copy, Dim

SIDES = (63, 1023, 4097, 8191)
TYPES = (torch.int8, torch.bfloat16, torch.float32)
UNALIGNED = ((1024, 50257, 768), (1023, 1023, 1023), (4097, 4097, 4097))
# The tile's sides, stages and warps.
TRITON_CONFIGS = [
    *((128, 256, 64, 3, 8), (256, 128, 64, 3, 8), (128, 128, 64, 4, 4), (128, 128, 64, 4, 8), (64, 256, 32, 4, 4)),
    *((128, 128, 32, 4, 4), (128, 64, 32, 4, 4), (64, 128, 32, 4, 4), (128, 64, 64, 4, 8), (64, 64, 64, 4, 4)),
]


def copy_us(side: int, dtype: torch.dtype, transposed: bool) -> dict[str, float]:
    """Of a cold square matrix into rows padded to 128 bytes."""
    sources = timing.rotation(torch.ones(side, side, device="cuda", dtype=dtype))
    pitch = side + -side % (128 // dtype.itemsize)
    target = sources[0].new_empty(side, pitch)
    strides = (1, side) if transposed else (side, 1)
    copy = Copy((Dim(side, strides[0], pitch), Dim(side, strides[1], 1)), pitch - side)
    launcher = bind(staging.launch([copy], dtype.itemsize), target.device.index)
    contenders = {
        "ours": lambda index: launcher(timing.stream().cuda_stream, sources[index].data_ptr(), target.data_ptr()),
        "torch": lambda index: target[:, :side].copy_(sources[index].T if transposed else sources[index]),
    }
    return timing.compare(contenders, len(sources), 2 + target.nbytes / 2e6, turns=5)


def copies() -> None:
    print("side  bytes  transposed        us   TB/s, both ways   torch's copy / ours")
    for side in SIDES:
        for dtype in TYPES:
            for transposed in (False, True):
                us = copy_us(side, dtype, transposed)
                rate = 2 * side * side * dtype.itemsize / us["ours"] / 1e6
                figures = f"{us['ours']:10.2f}{rate:18.2f}{us['torch'] / us['ours']:22.2f}"
                print(f"{side:4}{dtype.itemsize:7}{transposed!s:>12}{figures}", flush=True)


def product_us(m: int, n: int, k: int) -> dict[str, float]:
    from kirigemm.bench.triton_matmul import matmul

    x, weights = operands.random((m, k), dtypes.BF16), timing.rotation(operands.random((n, k), dtypes.BF16))
    out = x.new_empty(m, n)

    def triton(config: tuple[int, ...], index: int) -> None:
        *tile, stages, warps = config
        grid = (-(-m // tile[0]) * -(-n // tile[1]),)
        matmul[grid](x, weights[index], out, m, n, k, k, 1, 1, k, n, 1, *tile, 8, num_stages=stages, num_warps=warps)

    tritons = {config: functools.partial(triton, config) for config in TRITON_CONFIGS}
    with ThreadPoolExecutor() as pool:  # compiles them side by side
        list(pool.map(lambda run: run(0), tritons.values()))
    expected_us = kg.select(kg.Problem(m, n, k)).latency_us
    tuned = timing.compare(tritons, len(weights), 8 * expected_us, turns=3)
    contenders = {
        "ours": lambda index: kg.linear(x, weights[index], out=out),
        "cuBLAS": lambda index: torch.mm(x, weights[index].T, out=out),
        "Triton": tritons[min(tuned, key=tuned.__getitem__)],
    }
    return timing.compare(contenders, len(weights), expected_us)


def products() -> None:
    for sizes in UNALIGNED:
        us = product_us(*sizes)
        ratios = ", ".join(f"{us[peer] / us['ours']:.2f} times as fast as {peer}" for peer in ("cuBLAS", "Triton"))
        print(f"{' x '.join(map(str, sizes))}: {us['ours']:.1f} us, {ratios}", flush=True)


def main() -> None:
    parts = {"copies": copies, "products": products}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for part in parser.parse_args().parts or parts:
        parts[part]()


if __name__ == "__main__":
    main()
