"""Forced configs and guarded operands for the Hopper kernel. Run as a script, it is the sanitizer's workload."""

import dataclasses
import sys

import torch

import kirigemm as kg
from kirigemm import hardware, jit
from kirigemm.kernels.epilogue import PLAIN
from kirigemm.kernels.hopper.config import MULTICASTS
from kirigemm.kernels.hopper.source import source
from kirigemm.kernels.hopper.spec import Spec, fitted, spec_of
from kirigemm.model import selection
from kirigemm.problem import Limits

DEVICE = "cuda"  # the emulated tests set it to "cpu"
GUARD = 7.0
OUT_LAYOUTS = ("rows", "columns", "unaligned")


def compile_configs(configs, kind, fusion=PLAIN, forms=(False, True)):
    tiles = {spec_of(fitted(config, kind, PLAIN), kind).tile for config in configs}
    jit.compile_all({source(Spec(tile, fusion, general)) for tile in tiles for general in forms}, "sm_90")


def compile_menu(sparse, dtype):
    compile_configs(every_config(1, 1, sparse), kg.Problem(1, 1, 1, dtype, sparse).kind)


def every_config(m, n, sparse, dtype="bf16", **kind):
    """Gives each candidate but the sliced ones, whether or not the model would rank it for this shape."""
    problem = kg.Problem(m, n, 1, dtype, sparse, **kind)
    menu = selection.selector_for(problem.kind, hardware.profile("h200"), "hopper", Limits()).routes[0]
    return [menu.choice_of(problem, kernel).config for kernel, each in enumerate(menu.entries) if not each.workspace]


def uses(spec):
    """Gives a config for each way to run one kernel."""
    tile = spec.tile
    tile_m, tile_n = (tile.columns, tile.rows) if tile.swap else (tile.rows, tile.columns)
    ways = [
        {},
        *({"multicast": name} for name in MULTICASTS if name != "none"),
        *({"split_k": split} for split in (2, 3, 8)),
    ]
    fixed = {"tile_m": tile_m, "tile_n": tile_n, "swap": tile.swap, "warpgroups_k": tile.warpgroups_k}
    return [
        kg.Config(**fixed, stages=spec.max_stages(sharing), ctas_per_sm=sharing, grid=132 * sharing, **way)
        for sharing in range(1, spec.max_ctas_per_sm + 1)
        for way in ways
    ]


def crowded(config):
    """Gives the config few CTAs, two stages and uneven raster groups, so that each CTA takes many tiles and laps."""
    return dataclasses.replace(config, grid=4, stages=2, group=2)


def operands(m, n, k, sparse, dtype, *, integers):
    """x, the weight to multiply by and its dense form. NaN lies beyond every edge of x and of a dense weight."""
    generator = torch.Generator(DEVICE).manual_seed(m + n + k)

    def matrix(rows):
        if integers:
            values = torch.randint(-2, 3, (rows, k), generator=generator, device=DEVICE)
        else:
            values = torch.randn(rows, k, generator=generator, device=DEVICE)
        frame = torch.full((rows + 2, -(-k // 8) * 8 + 16), torch.nan, dtype=dtype, device=DEVICE)
        return frame[1:-1, 8 : 8 + k].copy_(values)

    x, w = matrix(m), matrix(n)
    if not sparse:
        return x, w, w
    w = kg.sparse.prune(w, scores=torch.rand(n, k, generator=generator, device=DEVICE))
    return x, kg.sparse.compress(w), w


class GuardedOutput:
    """An [m, n] view in the middle of a larger buffer."""

    def __init__(self, m, n, dtype, layout, batch=()):
        rows, columns = (n, m) if layout == "columns" else (m, n)
        margin = 3 if layout == "unaligned" else 8
        self.frame = torch.full((*batch, rows + 16, columns + 2 * margin), GUARD, dtype=dtype, device=DEVICE)
        self.inside = self.frame[..., 8:-8, margin:-margin]
        self.out = self.inside.mT if layout == "columns" else self.inside

    def multiply(self, x, w, config, **keywords):
        """Gives the product, written over NaN. It is all NaN if anything outside it changed."""
        self.frame.fill_(GUARD)
        self.inside.fill_(torch.nan)
        product = kg.linear(x, w, out=self.out, config=config, **keywords).clone()
        self.inside.fill_(GUARD)
        return product.where((self.frame == GUARD).all(), torch.nan)


def failing(configs, check):
    """Names the configs for which `check` gives a tensor with a false element. It waits for the card only once."""
    passed = torch.zeros(len(configs), dtype=torch.bool, device=DEVICE)
    for place, config in enumerate(configs):
        passed[place] = check(config).all()
    return [str(config) for config, has_passed in zip(configs, passed.tolist(), strict=True) if not has_passed]


def inexact_configs(m, n, k, sparse, dtype, layout, configs):
    x, w, dense = operands(m, n, k, sparse, dtype, integers=True)
    expected = (x.double() @ dense.double().T).to(dtype)
    output = GuardedOutput(m, n, dtype, layout)
    return failing(configs, lambda config: output.multiply(x, w, config) == expected)


def _sanitizer_workload(stride):
    """Every kernel under each use of a cluster, with the output's layouts and both orientations taken in turn."""
    m, n, k = (264, 520, 712) if stride == 1 else (136, 264, 328)
    for sparse in (False, True):
        configs = {
            (config.tile_m, config.tile_n, config.swap, config.multicast, config.split_k): crowded(config)
            for config in every_config(m, n, sparse)
            if config.split_k <= 3
        }
        for index, layout in enumerate(OUT_LAYOUTS):
            share = list(configs.values())[::stride][index :: len(OUT_LAYOUTS)]
            assert not inexact_configs(m, n, k, sparse, torch.bfloat16, layout, share)
        print("configs ran")


if __name__ == "__main__":
    _sanitizer_workload(int(sys.argv[1]))
