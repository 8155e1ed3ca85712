"""The Triton family's picks against torch's BLAS library, on the card that is present, in bf16.

python benchmarks/triton_family.py
"""

import collections
import statistics

import torch

import kirigemm as kg
from kirigemm.bench import operands, suite, timing
from kirigemm.dtypes import BF16

speeds = collections.defaultdict(list)
for n, k in suite.WEIGHTS:
    weights = timing.rotation(operands.random((n, k), BF16).mul_(k**-0.5))
    for m in suite.TOKENS:
        x, out = operands.random((m, k), BF16), weights[0].new_empty(m, n)
        choice = kg.select(kg.Problem(m, n, k), family="triton")
        torch.testing.assert_close(
            kg.linear(x, weights[0], config=choice.config), x @ weights[0].T, atol=0.05, rtol=0.02
        )
        contenders = {
            "ours": lambda copy, x=x, w=weights, out=out, c=choice.config: kg.linear(x, w[copy], out=out, config=c),
            "torch": lambda copy, x=x, w=weights, out=out: torch.mm(x, w[copy].T, out=out),
        }
        us = timing.compare(contenders, len(weights), choice.latency_us, turns=5)
        speeds[suite.regime(m)].append(us["torch"] / us["ours"])
        times = f"{us['ours']:.1f} us, predicted {choice.latency_us:.1f}, torch {us['torch']:.1f}"
        print(f"{m}x{n}x{k}: {times}; {choice.config}")
for regime, ratios in speeds.items():
    print(f"{regime}: {statistics.geometric_mean(ratios):.2f} times as fast as torch, and {min(ratios):.2f} at worst")
