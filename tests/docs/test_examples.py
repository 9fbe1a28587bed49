"""Each example program computes what its comment says."""

import runpy

import numpy as np
import pytest
from commands import EXAMPLES
from numpy.lib.stride_tricks import sliding_window_view

import ircomp
from ircomp.cli.random_inputs import random_inputs


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def convolution(image, filters):
    windows = sliding_window_view(np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    features = np.einsum("nchwij,fcij->nfhw", windows, filters)
    return features.reshape(1, 32, 14, 2, 14, 2).max((3, 5))


DENSE = np.array([[1, 0, -1], [2, 1, 0], [0, 1, 2], [-1, 3, 1]])
MEANINGS = {
    "matmul": np.matmul,
    "dense": lambda x: np.maximum(x @ DENSE + np.array([0.5, -20, 1]), 0),
    "mlp": lambda x, w1, b1, w2: softmax(np.maximum(x @ w1 + b1, 0) @ w2),
    "attention": lambda q, k, v: softmax(q @ k.mT / 8) @ v,
    "quantized_matmul": lambda x, q, scales, zero_points: x @ ((q - zero_points) * scales),
    "convolution": convolution,
}


@pytest.mark.parametrize("name", MEANINGS)
def test_program(name):
    program = ircomp.compile(ircomp.read(EXAMPLES / f"{name}.ir"))
    inputs = random_inputs(program.signatures["main"])
    expected = MEANINGS[name](*(x.astype(np.float64) for x in inputs))
    np.testing.assert_allclose(program["main"](*inputs), expected, atol=2e-4 * abs(expected).max())


def test_custom_pass():
    example = runpy.run_path(str(EXAMPLES / "custom_pass.py"))
    example["test_random_programs_keep_their_meaning"](examples=10)
