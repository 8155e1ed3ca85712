"""Forces the Hopper formats for quantised weights through their configs. As a script, it is a sanitizer's workload."""

import sys
from typing import NamedTuple

import numpy as np
import torch
from support import hopper_cases as cases
from support import quantized

import kirigemm as kg
from kirigemm import jit
from kirigemm.dtypes import BF16, E2M1, E4M3, E8M0, FP16, FP32, INT4, INT8, DType
from kirigemm.formats.quantized import Encoding
from kirigemm.kernels.hopper.source import source
from kirigemm.kernels.hopper.spec import menu


class Case(NamedTuple):
    x: DType
    encoding: Encoding
    stride: int = 1  # through the menu, where only the unpacking differs from another case's

    def __str__(self):
        code, scale, columns, rows, zero_points = self.encoding[:5]
        return f"{self.x}-{code}-{scale}-{rows}x{columns}" + "-zeros" * zero_points

    @property
    def kind(self):
        encoding = self.encoding
        scales = {"scale_dtype": encoding.scale, "scale_rows": encoding.group_rows, "zero_points": encoding.zero_points}
        return kg.Problem(1, 1, 1, self.x, w_dtype=encoding.code, scale_block=encoding.group_columns, **scales).kind

    def specs(self, general):
        specs = [spec for swap in (True, False) for spec in menu(self.kind, swap, general=general).values()]
        return specs[CASES.index(self) % self.stride :: self.stride]

    def configs(self):
        """Gives each kernel with each use of a cluster, and compiles them."""
        forms = (False, True) if self.stride == 1 else (True,)  # a sampled case is always run as a batch
        jit.compile_all({source(spec) for general in forms for spec in self.specs(general)}, "sm_90")
        return [config for spec in self.specs(False) for config in cases.uses(spec)]


CASES = [
    Case(BF16, Encoding(INT4, BF16, 128)),
    Case(BF16, Encoding(INT4, FP16, 32, zero_points=True), 3),
    Case(FP16, Encoding(INT4, FP16, 64, zero_points=True), 5),
    Case(FP16, Encoding(INT4, FP32, 0), 7),
    Case(BF16, Encoding(E2M1, E8M0, 32), 5),
    Case(FP16, Encoding(E2M1, E8M0, 32), 9),
    Case(BF16, Encoding(E2M1, E4M3, 16), 7),
    Case(FP16, Encoding(E2M1, E4M3, 16), 9),
    Case(BF16, Encoding(E4M3, FP32, 128, 128), 2),
    Case(FP16, Encoding(E4M3, FP16, 0), 9),
    Case(BF16, Encoding(INT8, BF16, 128, zero_points=True), 5),
    Case(FP16, Encoding(INT8, FP16, 0), 7),
    Case(E4M3, Encoding(E4M3, FP32, 128, 128)),
    Case(E4M3, Encoding(E4M3, E8M0, 128, 128), 7),
    Case(E4M3, Encoding(E4M3, BF16, 0), 5),
]


def _torch_type(dtype):
    return getattr(torch, dtype.array_name)


def weight(case, shape, *, small=True, exact=True):
    """Gives a quantised weight and its values. With `small`, sums of e4m3 codes are exact too."""
    parts = quantized.draw(case.encoding, shape, sum(shape), exact)
    if small and case.encoding.code is E4M3:
        parts["codes"] = np.rint(parts["codes"]) % 9 - 4
    values = torch.from_numpy(quantized.values(case.encoding, **parts)).to(cases.DEVICE)
    return quantized.build(case.encoding, **parts).to(cases.DEVICE, library="torch"), values


def activations(case, values, by_columns=False):
    """Gives x amid NaN, the keyword for its block scales if it is FP8, and what the two stand for."""
    *batch, m, k = values.shape
    frame = torch.full((*batch, m + 2, k + -k % 16 + 32), torch.nan, device=cases.DEVICE)
    frame[..., 1:-1, 16 : 16 + k] = values
    x = frame.to(_torch_type(case.x))[..., 1:-1, 16 : 16 + k]
    if case.x is not E4M3:
        return x, {}, values.double()
    scales = 2.0 ** torch.randint(-1, 2, (*batch, m, -(-k // 128)), device=cases.DEVICE)
    if by_columns:  # which TMA can read
        scales = torch.nn.functional.pad(scales.mT, (0, -m % 4), value=torch.nan).contiguous()[..., :m].mT
    return x, {"scale_a": scales}, values.double() * scales.repeat_interleave(128, -1)[..., :k]


def inexact_configs(case, m, n, k, layout, configs, batched=False):
    torch.manual_seed(m + n + k)
    batch = (2,) * (batched or case.stride > 1)
    w, dense = weight(case, (*batch, n, k))
    x, keywords, values = activations(case, torch.randint(-2, 3, (*batch, m, k), device=cases.DEVICE), layout == "rows")
    dtype = torch.float16 if case.x is FP16 else torch.bfloat16
    expected, output = (values @ dense.mT).to(dtype), cases.GuardedOutput(m, n, dtype, layout, batch)
    return cases.failing(configs, lambda config: output.multiply(x, w, config, **keywords) == expected)


def _sanitizer_workload(stride):
    for index, case in enumerate(CASES):
        configs = [cases.crowded(config) for config in case.configs() if config.split_k <= 2][index % stride :: stride]
        assert not inexact_configs(case, 136, 272, 1104, cases.OUT_LAYOUTS[index % 3], configs)
    print("configs ran")


if __name__ == "__main__":
    _sanitizer_workload(int(sys.argv[1]))
