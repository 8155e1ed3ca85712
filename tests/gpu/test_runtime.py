"""The runtime's device queries and objects, on a real card."""

import runpy

import pytest
from support import objects
from support.native_build import ROOT

from kirigemm import runtime

pytestmark = pytest.mark.gpu


def test_the_device_is_described_as_torch_describes_it():
    theirs, ours = pytest.importorskip("torch").cuda.get_device_properties(0), runtime.device_info(0)
    assert (ours.name, ours.compute_capability) == (theirs.name, (theirs.major, theirs.minor))
    assert (ours.sm_count, ours.l2_bytes) == (theirs.multi_processor_count, theirs.L2_cache_size)
    assert (ours.memory_bytes, ours.smem_per_block_bytes) == (theirs.total_memory, theirs.shared_memory_per_block_optin)


def test_clusters_fill_no_more_than_the_card():
    capacities = [runtime.cluster_capacity(0, size) for size in range(1, 17)]
    assert capacities == sorted(capacities, reverse=True)
    assert all(0 < size * held <= capacities[0] for size, held in enumerate(capacities, 1))


def test_work_flows_through_streams_and_events():
    objects.work_flows_through_streams_and_events()


def test_bad_arguments_are_refused():
    objects.bad_arguments_are_refused()


def test_the_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "own_kernel.py"))
    assert "1000 values are right" in capsys.readouterr().out
