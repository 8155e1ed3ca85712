"""The microbenchmarks' kernels do the work that they are timed for."""

import numpy as np
import pytest

from kirigemm import runtime
from kirigemm.calibration import microbenchmarks
from kirigemm.calibration.microbenchmarks import BOX_BYTES, LINKS, STAGES
from kirigemm.lowering.bind import bind

pytestmark = pytest.mark.gpu


def output_of(launch, words):
    """Runs a launch that reads `words`, as its boxes or its chain, into an output of all ones."""
    with runtime.Context(0) as context:
        given, out = (runtime.Memory(context, words.nbytes) for _ in range(2))
        given.write(words)
        out.fill(np.uint8(255))
        bind(launch, 0)(0, given.address, out.address, given.address)
        return out.read(np.uint32)


@pytest.mark.parametrize("loads", [1, LINKS // 2, LINKS + 7])
def test_the_chain_of_loads_ends_where_it_must(loads):
    chain, index = microbenchmarks.chain(), 0
    for _ in range(loads):
        index = chain[index]
    assert output_of(microbenchmarks.chase(loads), chain)[0] == index


@pytest.mark.parametrize(("loads", "stores"), [(STAGES, STAGES), (5 * STAGES + 3, 3 * STAGES + 1)])
def test_every_box_is_copied(loads, stores):
    words = np.arange(3 * STAGES * BOX_BYTES // 4, dtype=np.uint32)
    np.testing.assert_array_equal(output_of(microbenchmarks.copy(3, loads, stores), words), words)
