"""Forces the grouped scheduler through its configs, gathers and gates. As a script, it is a sanitizer's workload."""

import dataclasses
import sys
from typing import NamedTuple

import torch
from support import hopper_cases as cases
from support import hopper_quantized

import kirigemm as kg
from kirigemm import jit
from kirigemm.arithmetic import round_up
from kirigemm.dtypes import BF16, E2M1, E4M3, E8M0, FP32, INT4
from kirigemm.formats.quantized import Encoding
from kirigemm.kernels import hopper
from kirigemm.kernels.epilogue import fusion_of
from kirigemm.kernels.gemm import Epilogue, Gate, Groups, Slot, View, packed
from kirigemm.kernels.hopper.spec import menu
from kirigemm.lowering.bind import bind

WEIGHTS = {
    "int4": hopper_quantized.Case(BF16, Encoding(INT4, BF16, 128)),
    "mxfp4": hopper_quantized.Case(BF16, Encoding(E2M1, E8M0, 32)),
    "fp8": hopper_quantized.Case(BF16, Encoding(E4M3, FP32, 128, 128)),
    "fp8_by_fp8": hopper_quantized.Case(E4M3, Encoding(E4M3, FP32, 128, 128)),
}
HALVES, ALTERNATE = Gate(), Gate(interleaved=True, limit=40, up_offset=1)


class Case(NamedTuple):
    weight: str  # "dense", "transposed", "sparse", or one of WEIGHTS
    gate: Gate | None = None
    biased: bool = False
    stride: int = 1  # through the menu
    out_dtype: str = "bf16"

    def __str__(self):
        gate = self.gate and ("alternate" if self.gate.interleaved else "halves")
        return "-".join(filter(None, (self.weight, gate, "biased" * self.biased, self.out_dtype)))

    def gemm(self, m, n, k, groups):
        plain = kg.Problem(
            1, 1, 1, sparse=self.weight == "sparse", layout="nn" if self.weight == "transposed" else "nt"
        )
        kind = WEIGHTS[self.weight].kind if self.weight in WEIGHTS else plain.kind
        fields = kg.Problem._of(kind, (m, n, k, 1)).to_dict() | {"groups": groups, "out_dtype": self.out_dtype}
        bias = View(FP32, (0, 1), (n,)) if self.biased else None
        return packed(
            kg.Problem(**fields), Epilogue(bias=bias, activation=self.gate and kg.Activation("relu"), gate=self.gate)
        )

    def configs(self):
        gemm = self.gemm(2, 128, 128, 1)
        plain, swapped = (menu(gemm.problem.kind, swap, fusion_of(gemm.epilogue)).values() for swap in (False, True))
        every = (config for spec in [*list(swapped)[:: -self.stride], *plain] for config in cases.uses(spec))
        return [config for config in every if config.split_k <= (1 if self.gate else 2)]


CASES = [
    Case("dense"),
    Case("dense", HALVES),
    Case("dense", biased=True, stride=7, out_dtype="fp32"),
    Case("transposed", ALTERNATE, True, 3),
    Case("transposed", HALVES, True, 5),
    Case("sparse", stride=4),
    Case("sparse", HALVES, stride=3),
    Case("int4", stride=5),
    Case("int4", HALVES, stride=2),
    Case("mxfp4", ALTERNATE, True, 4),
    Case("fp8", HALVES, stride=4),
    Case("fp8_by_fp8", stride=4),
    Case("fp8_by_fp8", HALVES, stride=3),
    Case("fp8_by_fp8", biased=True, stride=23, out_dtype="fp32"),
]


def _integers(*shape, bound=2):
    return torch.randint(-bound, bound + 1, shape, device=cases.DEVICE).double()


def _weights(case, groups, n, k):
    """Gives the stored weights and their values."""
    if case.weight in WEIGHTS:
        matrix, values = hopper_quantized.weight(WEIGHTS[case.weight], (groups, n, k))
        return matrix.data, values
    w = _integers(groups, n, k).bfloat16()
    if case.weight == "sparse":
        w = kg.sparse.prune(w.view(-1, k), scores=torch.rand(groups * n, k, device=cases.DEVICE)).view(w.shape)
        return torch.stack([kg.sparse.compress(each).data for each in w]), w.double()
    return w.mT.contiguous() if case.weight == "transposed" else w, w.double()


def _padded(lines, pitch):
    return torch.nn.functional.pad(lines, (0, pitch - lines.shape[1]), value=torch.nan)


def _on_card(launch, arrays):
    bind(launch, 0)(0, *(arrays[slot].data_ptr() if slot in arrays else 0 for slot in Slot))


def inexact_configs(case, m, n, k, ends, configs, groups=Groups(), run=_on_card):  # noqa: B008  (a tuple)
    """`k` is a multiple of 16. The output starts as NaN, between guard rows."""
    torch.manual_seed(m + n + k)
    gemm = case.gemm(m, n, k, len(ends))._replace(groups=groups)
    in_lines = not groups.ends_are_wide  # x's scales lie as TMA can load them, or else by rows
    pitch = round_up(m, 4)
    gemm = gemm._replace(x_scales=gemm.x_scales and View(FP32, (1, pitch) if in_lines else (-(-k // 128), 1), (0,)))
    w, dense = _weights(case, len(ends), n, k)
    tokens = m // 3 + 1 if groups.gathers else m
    rows = torch.randint(tokens, (m,), device=cases.DEVICE) if groups.gathers else torch.arange(m, device=cases.DEVICE)
    x, bias = _integers(tokens, k), _integers(len(ends), n, bound=9) * case.biased
    scales = 2 ** _integers(tokens, -(-k // 128), bound=int(gemm.x_scales is not None))
    values = (x * scales.repeat_interleave(128, -1)[:, :k])[rows]

    expected, start = values.new_zeros(m, n), 0
    for group, end in enumerate(ends):
        end = min(max(end, start), m)
        expected[start:end], start = values[start:end] @ dense[group].T + bias[group], end
    if gate := case.gate:
        first, up = (expected[:, ::2], expected[:, 1::2]) if gate.interleaved else expected.chunk(2, -1)
        expected = first.clamp(0, gate.limit) * (up.clamp(-gate.limit, gate.limit) + gate.up_offset)
    expected[start:] = 0 if groups.clears_rest else cases.GUARD
    expected = torch.nn.functional.pad(expected, (0, 0, 64, 64), value=cases.GUARD).float()
    expected = expected.to(getattr(torch, gemm.out.dtype.array_name))

    frame = torch.empty_like(expected)
    arrays = {
        Slot.X: x.to(getattr(torch, gemm.x.dtype.array_name)),
        Slot.W: w,
        Slot.OUT: frame[64:],
        Slot.BIAS: bias.float(),
        Slot.X_SCALES: (_padded(scales.T, pitch) if in_lines else scales).float().contiguous(),
        Slot.ENDS: torch.tensor(ends, dtype=torch.int64 if groups.ends_are_wide else torch.int32, device=cases.DEVICE),
        Slot.X_ROWS: rows.int(),
    }
    launches = {config: hopper.launch(gemm, config, kg.gpu("h200")).launches[0] for config in configs}
    jit.compile_all({launch.source for launch in launches.values()}, "sm_90")

    def is_exact(config):
        frame.fill_(cases.GUARD)[64 : 64 + (m if groups.clears_rest else start)] = torch.nan
        run(launches[config], arrays)
        return frame == expected

    return cases.failing(launches, is_exact)


def _sanitizer_workload(stride):
    for index, case in enumerate(CASES):
        configs = [dataclasses.replace(config, grid=4) for config in case.configs()][index % stride :: stride]
        ends, groups = [0, 1, 290, 200, -5, 310 + index % 3 * 10], Groups(gathers=index % 2 == 1)
        assert not inexact_configs(case, 320, 384, 400, ends, configs, groups)
    print("configs ran")


if __name__ == "__main__":
    _sanitizer_workload(int(sys.argv[1]))
