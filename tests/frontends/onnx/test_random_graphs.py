"""Random graphs agree with ONNX Runtime, or else with onnx.reference. `python bench check fuzz graphs` runs more."""

import random

import pytest
from hypothesis import HealthCheck, given, settings
from onnx_graphs import check_graph, graphs, random_graph

from ircomp.frontends.onnx.readers import READERS


@pytest.mark.slow
@settings(max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(graphs())
def test_random_graphs(graph):
    check_graph(graph)


def test_a_wrong_reader_is_caught(monkeypatch):
    monkeypatch.setitem(READERS, "Identity", lambda x: x + 0.25)
    with pytest.raises(AssertionError):
        for seed in range(10):
            check_graph(random_graph(random.Random(seed)))
