"""From a call's inputs to the program that can take them, and its results.

One program serves nearly all calls. ONNX Runtime allows more than it does: a tensor where the model
states a scalar or no rank, different sizes under one name, an input in place of an initializer, and
ranks that depend on the inputs. For each of those a variant of the model is compiled on demand.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from ircomp.errors import CANCELLED, FIX_DIMS, OUT_OF_RANGE, Error
from ircomp.onnxruntime import status
from ircomp.onnxruntime.edits import Edits
from ircomp.onnxruntime.elements import code_of, dtype_of_type, name_of
from ircomp.onnxruntime.model import Model, NodeArg
from ircomp.onnxruntime.options import RunOptions
from ircomp.onnxruntime.values import contents
from ircomp.runtime.foreign import as_array
from ircomp.runtime.library import Compiled

_KEPT_VARIANTS = 32
#: An input of at most so many integers may be a list of axes or a shape.
_MOST_AXES = 16

_cached_dtype = lru_cache(dtype_of_type)


def _array(arg: NodeArg, given: Any) -> Any:
    """Strings and maps are left to the program."""
    if (dtype := _cached_dtype(arg.type)) is None:
        return given
    if given is None:
        raise status.InvalidArgument(f"the input {arg.name!r} is None")
    try:
        has_no_type = type(given) in (list, tuple, bool, int, float)
        array = np.array(given, dtype) if has_no_type else as_array(given)
    except (ValueError, TypeError, OverflowError) as error:
        raise status.InvalidArgument(f"the input {arg.name!r} is no {arg.type}: {error}") from None
    if array.dtype != dtype and array.dtype.name != dtype.name:
        found = f"tensor({name_of(code_of(array.dtype))})"
        raise status.InvalidArgument(f"the input {arg.name!r} must be {arg.type}, not {found}")
    if arg.extents and (
        len(arg.extents) != array.ndim
        or any(isinstance(n, int) and n != got for n, got in zip(arg.extents, array.shape))
    ):
        problem = f"must have the shape {arg.extents}, not {list(array.shape)}"
        raise status.InvalidArgument(f"the input {arg.name!r} {problem}")
    return array


def _general_shapes(given: Mapping[NodeArg, Any]) -> dict[str, list[int | str | None]]:
    """For the inputs that do not fit what the model states: the least that must change."""
    sizes: dict[object, set[int]] = {}
    for arg, array in given.items():
        for extent, size in zip(arg.extents or (), array.shape):
            sizes.setdefault(extent, set()).add(size)
    shapes: dict[str, list[int | str | None]] = {}
    for arg, array in given.items():
        if arg.extents is None:
            shape: list[int | str | None] = [None] * array.ndim
        elif not arg.extents:
            shape = [1 if size == 1 else None for size in array.shape]
        else:
            shape = [n if len(sizes[n]) == 1 or n == "?" else None for n in arg.extents]
        if shape != arg.extents:
            shapes[arg.name] = shape
    return shapes


def _may_be_axes(dtype: np.dtype[Any] | None, shape: Any) -> bool:
    is_short = not shape or (len(shape) == 1 and shape[0] <= _MOST_AXES)
    return dtype is not None and dtype.kind in "ib" and is_short


def _leaves_something_open(arg: NodeArg) -> bool:
    if arg.extents is None or not all(isinstance(n, int) for n in arg.extents):
        return True
    return _may_be_axes(_cached_dtype(arg.type), arg.extents)


def _as_status(error: Error) -> status.Status:
    """ONNX Runtime blames the arguments for a bad index, and the node for its other failures."""
    is_argument = error.location is None or OUT_OF_RANGE in error.message
    return status.InvalidArgument(str(error)) if is_argument else status.Fail(str(error))


class Calls:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._args = {arg.name: arg for arg in (*model.inputs, *model.overridable)}
        self._variants: dict[str, Compiled | str] = {}
        #: The program of the model as it stands, if that can be compiled.
        self.usual: Compiled | None = None
        tensors = (arg for arg in model.inputs if arg.type.startswith("tensor"))
        if any(arg.extents is None for arg in tensors):
            return
        program = self._program(model.edits)
        if not isinstance(program, str):
            self.usual = program
        elif any(map(_leaves_something_open, model.inputs)):
            message = f"the model will be compiled for each new shape of its inputs: {program}"
            warnings.warn(message, stacklevel=3)
        else:
            raise status.Fail(program)

    def _program(self, edits: Edits) -> Compiled | str:
        key = json.dumps(edits.key())
        if (program := self._variants.pop(key, None)) is None:
            program = self._model.program(edits)
        self._variants[key] = program
        for oldest in list(self._variants)[:-_KEPT_VARIANTS]:
            self._variants.pop(oldest, None)
        return program

    def _checked(self, feed: Mapping[str, Any]) -> dict[NodeArg, Any]:
        if missing := [arg.name for arg in self._model.inputs if arg.name not in feed]:
            raise ValueError(f"the inputs {missing} are missing: there are only {list(feed)}")
        for name in feed:
            if name not in self._args:
                known = list(self._args)
                raise status.InvalidArgument(f"there is no input {name!r}: there are {known}")
        return {
            x: _array(x, contents(feed[name])) for name, x in self._args.items() if name in feed
        }

    def _ever_more_specific(self, given: Mapping[NodeArg, Any]) -> Iterator[Edits]:
        arrays = {arg: x for arg, x in given.items() if _cached_dtype(arg.type) is not None}
        overridden = tuple(arg.name for arg in self._model.overridable if arg in given)
        constants = {k: x for k, x in self._model.edits.constants.items() if k not in overridden}
        edits = self._model.edits._replace(overridden=overridden, constants=constants)
        yield edits._replace(shapes=_general_shapes(arrays))
        edits = edits._replace(shapes={arg.name: list(x.shape) for arg, x in arrays.items()})
        yield edits
        axes = {arg.name: x for arg, x in arrays.items() if _may_be_axes(x.dtype, x.shape)}
        if axes:
            yield edits._replace(constants=constants | axes)

    def results(self, feed: Mapping[str, Any], options: RunOptions | None) -> Any:
        """As a program returns them."""
        given = self._checked(feed)
        named = {arg.name: x for arg, x in given.items()}
        problem = ""
        for edits in self._ever_more_specific(given):
            if isinstance(program := self._program(edits), str):
                problem = program
                continue
            arguments = [named[name] for name in program.input_names("main")]
            try:
                return call(program, arguments, options)
            except Error as error:
                if FIX_DIMS not in error.message:
                    raise _as_status(error) from None
                problem = str(error)
        raise status.Fail(problem)


def call(program: Compiled, arguments: list[Any], options: RunOptions | None) -> Any:
    """Cancelling ends all of a program's calls, so those that were not meant start again."""
    running = options._running if options else []
    running.append(program.cancel)
    try:
        while not (options and options.terminate):
            try:
                return program["main"](*arguments)
            except Error as error:
                if error.message != CANCELLED:
                    raise
    finally:
        running.remove(program.cancel)
    raise status.Fail("the call was ended by the terminate flag of its options")
