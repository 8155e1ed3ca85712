import pytest

from kirigemm.bench.results import Result, summarise


def test_means_are_geometric_and_leave_out_shapes_where_one_side_failed():
    results = [
        Result((1, 8, 8), "decode", {"dense": 1, "cublas": 8}),
        Result((2, 8, 8), "decode", {"dense": 4, "cublas": 2}),
        Result((3, 8, 8), "decode", {"dense": 9}, {"cublas": "out of memory"}),
        Result((512, 8, 8), "mid", {"dense": 2, "cublas": 3}),
    ]
    (summary,) = summarise(results)
    assert summary.means == pytest.approx({"decode": 2, "mid": 1.5})
    assert (summary.shapes, summary.worst, summary.worst_shape) == (3, 0.5, (2, 8, 8))
