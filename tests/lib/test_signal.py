"""Fourier transforms of any length against NumPy's."""

import numpy as np
import pytest
from lib_programs import check, module_for

import ircomp
from ircomp.lib import signal


def expected(x, length, count, inverse):
    values = x.astype("f8") @ [1, 1j][: x.shape[-1]]
    terms = (np.fft.ifft if inverse else np.fft.fft)(values, length, axis=1)[:, :count]
    return np.stack([terms.real, terms.imag], -1)


@pytest.mark.parametrize(
    ("shape", "length", "count", "inverse", "dtype"),
    [
        ((2, 1100, 2), 1100, 1100, False, "f4"),  # Three factors.
        ((1, 300, 3, 1), 400, 201, False, "f4"),  # Real, padded, and not the last axis.
        ((1, 300, 2), 254, 254, True, "f8"),  # Cut, with a factor of 127.
        ((2, 263, 1), 263, 132, True, "f4"),  # A prime.
    ],
)
def test_known_lengths(shape, length, count, inverse, dtype):
    x = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    wanted = expected(x, length, count, inverse)
    tolerance = 30 * np.finfo(dtype).eps * np.abs(wanted).max()
    check(lambda x: [signal.dft(x, 1, length, count, inverse)], [x], [wanted], False, tolerance)


def test_one_program_serves_every_length():
    def build(x):
        return [signal.dft(x.reshape([*x.shape[:2], 2]), 1, x.shape[1], x.shape[1])]

    main = ircomp.compile(module_for(build, [np.zeros((1, 1, 2), "f4")], dynamic=True))["main"]
    for length in 1, 2, 17, 127, 131, 360, 2 * 137, 4096, 100_003:
        x = np.random.default_rng(length).standard_normal((2, length, 2), "f4")
        wanted = expected(x, length, length, False)
        np.testing.assert_allclose(main(x), wanted, atol=2e-6 * np.abs(wanted).max())


def test_the_first_and_middle_terms_of_a_real_signal_are_real():
    x = np.random.default_rng(0).standard_normal((3, 2 * 131, 1), "f4")
    terms = ircomp.interpret(module_for(lambda x: [signal.dft(x, 1, 262, 132)], [x]))["main"](x)
    assert not terms[:, [0, 131], 1].any()
