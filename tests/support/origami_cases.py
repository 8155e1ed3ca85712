"""Hardware, problems and configs, made as a program written for Origami makes them."""

import itertools

import kirigemm.compat.origami as origami

MIB = 2**20
CARDS = {
    "gfx90a": (104, 65536, 8 * MIB, 1_700_000),
    "gfx942": (304, 65536, 4 * MIB, 2_100_000),
    "gfx950": (256, 163840, 4 * MIB, 2_400_000),
    "gfx1100": (96, 65536, 6 * MIB, 2_500_000),
    "gfx1151": (40, 65536, 2 * MIB, 2_900_000),
    "gfx1201": (64, 65536, 8 * MIB, 2_970_000),
}


def assigned(record, **fields):
    for name, value in fields.items():
        setattr(record, name, value)
    return record


def hardware(arch="gfx942", **fields):
    return assigned(origami.get_hardware_for_arch(origami.architecture_t[arch], *CARDS[arch]), **fields)


def problem(m, n, k, dtype="bf16", **fields):
    member = origami.string_to_datatype(dtype) if isinstance(dtype, str) else dtype
    types = dict.fromkeys(("a_dtype", "b_dtype", "mi_dtype"), member)
    given = {**types, "d_dtype": origami.data_type_t.BFloat16, "a_transpose": origami.transpose_t.T, **fields}
    return assigned(origami.problem_t(), size=origami.dim3_t(m, n, k), **given)


def config(m, n, k, mi=(16, 16, 16), **fields):
    return assigned(
        origami.config_t(), mt=origami.dim3_t(m, n, k), mi=origami.dim3_t(*mi), **{"occupancy": 1, **fields}
    )


def tiles_of_tritonblas(mi=(16, 16, 16), **fields):
    sides = (16, 32, 64, 128, 256)
    return [config(*tile, mi, **fields) for tile in itertools.product(sides, sides, (*sides, 512))]


def shape(dim):
    return dim.m, dim.n, dim.k
