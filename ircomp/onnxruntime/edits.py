"""What a session's options, or one of its calls, change in the model before it is compiled."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray


class Edits(NamedTuple):
    #: Sizes for dims, by their names and by their denotations.
    dims: Mapping[str, int] = {}
    denoted_dims: Mapping[str, int] = {}
    #: Values for initializers, and for inputs that then are none any more.
    constants: Mapping[str, NDArray[Any]] = {}
    #: The initializers that become inputs.
    overridden: tuple[str, ...] = ()
    #: Shapes of inputs, in place of those that the model states.
    shapes: Mapping[str, list[int | str | None]] = {}

    def key(self) -> list[Any]:
        """As JSON can hold it."""
        digests = {name: _digest(array) for name, array in self.constants.items()}
        return list(self._replace(constants=digests))


def _digest(array: NDArray[Any]) -> Any:
    contents = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return array.dtype.name, array.shape, hashlib.sha256(contents).hexdigest()
