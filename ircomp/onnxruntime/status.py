"""The exceptions that applications catch. ONNX Runtime has one for each of its statuses."""

from __future__ import annotations


class Status(Exception):
    pass


class Fail(Status):
    pass


class InvalidArgument(Status):
    pass


class NoSuchFile(Status):
    pass


class InvalidProtobuf(Status):
    pass


class InvalidGraph(Status):
    pass


class NotImplemented(Status):
    pass


_NEVER_RAISED = """DeviceReset EPFail EngineError ModelLoadCanceled ModelLoaded
ModelRequiresCompilation NoModel NotFound RuntimeException"""
CLASSES: dict[str, type[Status]] = {kind.__name__: kind for kind in Status.__subclasses__()} | {
    name: type(name, (Status,), {}) for name in _NEVER_RAISED.split()
}
