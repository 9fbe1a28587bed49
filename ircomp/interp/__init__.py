"""The meaning of every op, in NumPy. It is the reference for every pass and for compiled code."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ircomp import host
from ircomp.analysis.signatures import signature_of
from ircomp.analysis.state_axes import batch_axes, growing_axes
from ircomp.dtypes import named_dtype
from ircomp.interp.branching import selected, truncated
from ircomp.interp.machine import Machine
from ircomp.ir import Array, Module
from ircomp.ops.entropy import ENTROPY, carried_over, is_entropy
from ircomp.runtime.signature import Program, Signature, checked_arguments, in_order, returned
from ircomp.targets import Target


class Interpreted(Program):
    """``target`` matters only to ``stream.tensor.sizeof``. A call that fails changes no state.
    ``normalize`` is that pass, after which ``truncate`` and ``select`` can tell the dims."""

    normalize: Callable[[Module], Module] | None = None
    #: The values of the globals, once a call has succeeded.
    _state: dict[str, Array] | None = None
    _turn = threading.RLock()

    def __init__(
        self,
        module: Module,
        target: Target | None = None,
        normalize: Callable[[Module], Module] | None = None,
    ) -> None:
        self.module, self.target, self.normalize = module, target, normalize
        self.metadata = dict(module.metadata)
        signatures = [signature_of(function) for function in module.functions if function.public]
        super().__init__(signatures, [partial(self._call, signature) for signature in signatures])

    def context(self) -> Interpreted:
        return Interpreted(self.module, self.target, self.normalize)

    def reset(self) -> None:
        self._state = None

    def copy(self) -> Interpreted:
        """The arrays are never written, so the two can share them."""
        branch = self.context()
        branch._state = self._state
        return branch

    def truncate(self, length: int) -> None:
        with self._turn:
            self._state = truncated(self._globals(), growing_axes(self._normalized), length)

    def select(self, rows: Sequence[int] | NDArray[Any]) -> None:
        with self._turn:
            self._state = selected(self._globals(), batch_axes(self._normalized), rows)

    @cached_property
    def _normalized(self) -> Module:
        return self.normalize(self.module) if self.normalize else self.module

    def _globals(self) -> dict[str, Array]:
        if self._state is not None:
            return self._state
        machine = Machine(self.module, self.target)
        machine.initialize()
        return machine.globals

    def _call(self, signature: Signature, /, *positional: Any, **named: Any) -> Any:
        given = in_order(signature, positional, named) if named else positional
        arrays = checked_arguments(signature, given)
        # The IR's integers are held as signed.
        arrays = [x.view(f"i{x.itemsize}") if x.dtype.kind == "u" else x for x in arrays]
        with self._turn if carried_over(self.module.globals) else nullcontext():
            machine = Machine(self.module, self.target)
            machine.globals |= self._globals()
            if is_entropy(ENTROPY, self.module.globals.get(ENTROPY)):
                machine.globals[ENTROPY] = np.array(secrets.randbits(64) - 2**63, np.int64)
            results = machine.call(signature.name, arrays)
            self._state = machine.globals
        typed = zip(results, signature.results)
        return returned(
            signature, [np.array(x, order="C").view(named_dtype(p.dtype)) for x, p in typed]
        )

    def __getstate__(self) -> dict[str, Any]:
        """As with compiled programs, a pickle starts afresh."""
        kept = {name: value for name, value in vars(self).items() if name != "_normalized"}
        return kept | {"_state": None}


# A thread that held the lock is not in the child, and its call has changed no state there.
host.register_at_fork(after_in_child=lambda: setattr(Interpreted, "_turn", threading.RLock()))
