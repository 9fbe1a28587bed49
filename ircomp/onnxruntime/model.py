"""A session's model: what it tells of itself, and its programs, through the cache."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from ircomp import host
from ircomp.cache.libraries import Inputs
from ircomp.errors import Error
from ircomp.onnxruntime import status
from ircomp.onnxruntime.edits import Edits
from ircomp.runtime.library import Compiled
from ircomp.stamps import current_stamp, stamp_of, status_of


class NodeArg:
    def __init__(self, name: str, type: str, shape: list[int | str | None] | None) -> None:
        self.name = name
        self.type = type
        #: None if the rank is unknown, which ``shape`` does not tell from a scalar's.
        self.extents = shape

    @property
    def shape(self) -> list[int | str | None]:
        return list(self.extents or ())

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Model:
    """``options`` are those of ``ircomp.compile``, and ``edits`` hold for all of its programs."""

    def __init__(
        self,
        source: str | bytes,
        edits: Edits,
        threads: int | None,
        options: Mapping[str, Any],
        is_cached: bool = True,
    ) -> None:
        self.edits = edits
        self._threads = threads
        self._options = options
        self._source = source if isinstance(source, bytes) else self._opened(source)
        self._inputs = Inputs([self._source], is_cached)
        # Only a path has external data, so the same contents as bytes give another answer.
        question = ["interface", isinstance(source, bytes), edits.key()]
        interface = self._inputs.remembered(question, self._read_interface)
        self.inputs, self.overridable, self.outputs = (
            [NodeArg(*port) for port in interface[side]]
            for side in ("inputs", "overridable", "outputs")
        )
        self.metadata = ModelMetadata(**interface["metadata"])
        self.external: list[str] = interface["external"]
        if isinstance(self._source, str):
            paths = [os.path.join(os.path.dirname(self._source), x) for x in self.external]
            self._stamps |= {path: current_stamp(path) for path in paths}
            self._inputs.add(paths)

    def _opened(self, path: str) -> str:
        """The file stays open, since a later call may need code that is not compiled yet."""
        try:
            self._descriptor = host.open_for_reading(path, may_move=True)
        except OSError as error:
            raise status.NoSuchFile(f"cannot read {path}: {error.strerror}") from None
        weakref.finalize(self, os.close, self._descriptor)
        self._status = status_of(self._descriptor)
        path = os.path.join(os.getcwd(), path) if not os.path.isabs(path) else path
        self._stamps: dict[str, tuple[int, ...] | None] = {path: stamp_of(self._status)}
        return path

    def source(self) -> str | bytes:
        """The model as it was when the session was made."""
        if isinstance(self._source, bytes):
            return self._source
        if all(current_stamp(path) == stamp for path, stamp in self._stamps.items()):
            return self._source
        then, now = self._status, status_of(self._descriptor)
        if self.external or (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise status.Fail(f"this needs new code, but {self._source} or its data has changed")
        contents = bytearray(now.st_size)
        host.read_at(self._descriptor, memoryview(contents), 0)
        return bytes(contents)

    def _read_interface(self) -> dict[str, Any]:
        from ircomp.onnxruntime.protos import interface_of

        return interface_of(self._source, self.edits)

    def _compiled(self, edits: Edits) -> Compiled:
        def read() -> Any:
            from ircomp.onnxruntime.protos import module_of

            return module_of(self.source(), edits)

        return self._inputs.compiled(read, self._threads, edits.key(), **self._options)

    def program(self, edits: Edits) -> Compiled | str:
        """The program, or the text of a node's refusal, which may not hold if more is known of the
        inputs. The cache keeps refusals too, so that no later start has to compile to find one."""
        made: list[Compiled] = []

        def refusal() -> str:
            try:
                made.append(self._compiled(edits))
            except Error as error:
                if error.location is None or not error.location.node:
                    raise
                return str(error)
            return ""

        try:
            if reason := self._inputs.remembered(["refusal", edits.key(), self._options], refusal):
                return str(reason)
            return made[0] if made else self._compiled(edits)
        except Error as error:
            raise status.Fail(str(error)) from None
