"""Running a model on samples, to fill in ``Options.calibration`` for ``lower-precision``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

from ircomp.calibration.moments import fits_of
from ircomp.calibration.samples import Call, calls_of, read_samples
from ircomp.calibration.widths import within_error
from ircomp.errors import Error
from ircomp.ir import Module
from ircomp.ir.data import Held, text_digest
from ircomp.passes.seed import SEEDED, with_seed
from ircomp.targets import Options
from ircomp.targets.calibration import Calibration

#: Under ``max_error``, one in so many of each function's calls is kept out of the fit.
_HELD_OUT_EVERY = 4


def _split(calls: Sequence[Call]) -> tuple[list[Call], list[Call]]:
    """Those to fit, and those to judge by."""
    fitted = list[Call]()
    held_out = list[Call]()
    for function in dict.fromkeys(call.function for call in calls):
        own = [call for call in calls if call.function == function]
        if len(own) < 2:
            raise Error(f"--max-error needs two samples of @{function} or more, to keep one out")
        for number, call in enumerate(own):
            (fitted if (len(own) - 1 - number) % _HELD_OUT_EVERY else held_out).append(call)
    return fitted, held_out


class Calibrator:
    """Checked samples of a module, and what is asked of them. Its text tells it from any other."""

    def __init__(self, module: Module, source: object, samples: object, max_error: object) -> None:
        if max_error is not None and not (isinstance(max_error, Real) and 0 < max_error < 1):  # type: ignore[operator]
            raise Error(f"--max-error must be a number between 0 and 1, not {max_error!r}")
        self.bound = float(max_error) if isinstance(max_error, Real) else math.inf
        self.calls = calls_of(read_samples(() if samples is None else samples, source), module)
        if not self.calls:
            needs = "calibration needs" if max_error is None else "--max-error needs --calibration:"
            raise Error(f"{needs} at least one sample")
        self.module = module

    def __repr__(self) -> str:
        calls = [(c.function, *(Held(x).fingerprint() for x in c.arguments)) for c in self.calls]
        return f"Calibrator({text_digest(calls, self.bound)})"

    def __call__(self, options: Options) -> Options:
        options = replace(options, calibration=None)
        # The same samples must give the same library, also where the model draws numbers.
        module = self.module if SEEDED in self.module.globals else with_seed(self.module, 0)
        if self.bound == math.inf:
            if options.precision not in ("int8", "int4"):
                raise Error("--calibration needs --precision int8 or int4, or --max-error")
            return replace(
                options, calibration=Calibration(fits_of(module, options, self.calls), {})
            )
        called = {call.function for call in self.calls}
        for function in module.functions:
            if function.public and function.name not in called:
                raise Error(
                    f"--max-error needs samples of each function, but @{function.name} has none"
                )
        options = replace(options, precision="int4") if options.precision == "f32" else options
        fitted, held_out = _split(self.calls)
        fits = fits_of(module, options, fitted)
        return within_error(module, options, fits, fitted, held_out, self.bound)
