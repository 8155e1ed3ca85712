"""The Hopper kernel in other types, layouts, batches and epilogues, forced through its configs on exact inputs."""

import sys
from dataclasses import dataclass

import torch
from support import hopper_cases as cases

import kirigemm as kg
from kirigemm import dtypes
from kirigemm.kernels.epilogue import Fusion


@dataclass(frozen=True)
class Case:
    dtype: str = "bf16"
    sparse: bool = False
    layout: str = "nt"
    out_dtype: str | None = None
    w_dtype: str | None = None
    fast_accumulate: bool = False
    fused: bool = False  # with every term of the epilogue, and c in place
    stride: int = 1  # through the menu, where the main loop is that of another case

    def __str__(self):
        return "-".join(
            name if value is True else value
            for name, value in vars(self).items()
            if isinstance(value, str) or value is True
        )

    def problem(self, m=1, n=1, k=1):
        fields = {name: getattr(self, name) for name in ("layout", "out_dtype", "w_dtype", "fast_accumulate")}
        return kg.Problem(m, n, k, self.dtype, self.sparse, **fields)

    def configs(self, m, n):
        """Of the default layout, so that tiles which the model would not use with this one are tried too."""
        configs = cases.every_config(m, n, self.sparse, self.dtype, fast_accumulate=self.fast_accumulate)
        sizes = sorted({_size(config) for config in configs})[:: -self.stride]
        configs = [config for config in configs if _size(config) in sizes]
        kind = self.problem().kind
        fusion = Fusion(True, True, kind.out, "relu") if self.fused else Fusion()
        cases.compile_configs(configs, kind, fusion, (False, True) if self.stride == 1 else (True,))
        return configs


CASES = [
    Case(layout="tn"),
    Case(layout="nn", stride=3),
    Case("fp16", layout="tt", stride=7),
    Case(sparse=True, layout="tt", stride=2),
    Case(fused=True, stride=2),
    Case(sparse=True, out_dtype="fp32", fused=True, stride=4),
    Case("e4m3"),
    Case("e4m3", sparse=True),
    Case("e4m3", sparse=True, fast_accumulate=True),
    Case("e5m2", w_dtype="e4m3", out_dtype="fp16", fast_accumulate=True, stride=7),
    Case("e4m3", out_dtype="e4m3", fused=True, stride=5),
    Case("int8"),
    Case("int8", sparse=True, fused=True, stride=5),
    Case("int8", out_dtype="int8", stride=5),
    Case("tf32"),
    Case("tf32", sparse=True, stride=3),
]


def _size(config):
    return (config.tile_n, config.tile_m) if config.swap else (config.tile_m, config.tile_n)


def _torch_type(dtype):
    return getattr(torch, dtype.array_name)


def _integers(*shape, bound=2):
    return torch.randint(-bound, bound + 1, shape, device=cases.DEVICE).double()


def _framed(values, dtype, row_major):
    """A copy with aligned lines, amid NaN or, in int8, a large number."""
    values = values if row_major else values.mT
    *batch, lines, length = values.shape
    frame = torch.full((*batch, lines + 2, length + -length % 16 + 32), torch.nan, device=cases.DEVICE)
    frame[..., 1:-1, 16 : 16 + length] = values
    view = (frame.nan_to_num(99) if dtype is dtypes.INT8 else frame).to(_torch_type(dtype))[..., 1:-1, 16 : 16 + length]
    return view if row_major else view.mT


def _rounded(values, dtype):
    limit = {dtypes.INT8: 127, dtypes.E4M3: 448}.get(dtype)
    values = values.clamp(-limit - (dtype is dtypes.INT8), limit) if limit else values
    return (values.round() if dtype in (dtypes.INT8, dtypes.INT32) else values.float()).to(_torch_type(dtype))


def inexact_configs(case, m, n, k, out_layout, configs, batched=False):
    """With `batched`, x and w broadcast against each other; a sparse w is shared by the batch."""
    torch.manual_seed(m + n + k)
    kind = case.problem().kind
    batched = batched or case.stride > 1  # which halves the kernels to compile
    x = _integers(*(2, 1) * batched, m, k)
    w = _integers(*(3,) * (batched and not case.sparse), n, k)
    weight = _framed(w, kind.w, kind.w_is_k_major)
    if case.sparse:
        pruned = kg.sparse.prune(weight, scores=torch.rand(n, k, device=cases.DEVICE))
        w, weight = pruned.double(), kg.sparse.compress(pruned)
    expected = x @ w.mT
    x = _framed(x, kind.x, kind.x_is_k_major)
    keywords = {
        "out_dtype": _torch_type(kind.out),
        "tf32": case.dtype == "tf32",
        "fast_accumulate": case.fast_accumulate,
    }

    rows, columns = (n, m) if out_layout == "columns" else (m, n)
    margin = 3 if out_layout == "unaligned" else 16

    def inside(frame):
        view = frame[..., 8:-8, margin:-margin]
        return view.mT if out_layout == "columns" else view

    before = torch.full(
        (*expected.shape[:-2], rows + 16, columns + 2 * margin), cases.GUARD, device=cases.DEVICE
    ).double()
    inside(before).copy_(_integers(*expected.shape, bound=9))
    frame = _rounded(before, kind.out)
    if case.fused:
        scale_a, scale_b, beta = _integers(m, 1), _integers(1, n), _integers(m, 1)
        bias = _integers(*expected.shape[:-2], 1, n, bound=50)
        expected = 0.5 * scale_a * scale_b * expected + beta * inside(before) + bias
        expected = torch.where(expected <= -20, 0, expected.clamp(max=500))
        keywords |= {"alpha": 0.5, "scale_a": scale_a.float(), "scale_b": scale_b.half(), "bias": bias.bfloat16()}
        keywords |= {
            "beta": beta.float(),
            "c": inside(frame),
            "activation": kg.Activation("relu", threshold=-20, bound=500),
        }
    after = before.clone()
    inside(after).copy_(expected)
    before, after = _rounded(before, kind.out), _rounded(after, kind.out).double()

    def is_exact(config):
        frame.copy_(before)
        kg.matmul(x, weight.T if case.sparse else weight.mT, out=inside(frame), config=config, **keywords)
        return frame.double() == after

    return cases.failing(configs, is_exact)


def _sanitizer_workload(stride):
    for index, case in enumerate(CASES):
        configs = [cases.crowded(config) for config in case.configs(136, 272) if config.split_k <= 2][
            index % stride :: stride
        ]
        assert not inexact_configs(case, 136, 272, 560, cases.OUT_LAYOUTS[index % 3], configs, batched=True)
    print("configs ran")


if __name__ == "__main__":
    _sanitizer_workload(int(sys.argv[1]))
