"""``InferenceSession``."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ircomp.errors import Error
from ircomp.onnxruntime import status
from ircomp.onnxruntime.binding import IOBinding
from ircomp.onnxruntime.calls import Calls, call
from ircomp.onnxruntime.edits import Edits
from ircomp.onnxruntime.environment import CPU, Settings, ignored, warn_of_absent
from ircomp.onnxruntime.model import Model, ModelMetadata, NodeArg
from ircomp.onnxruntime.options import RunOptions, SessionOptions
from ircomp.onnxruntime.values import OrtValue
from ircomp.runtime.contexts import MAX_THREADS


def _threads(options: SessionOptions) -> int:
    count = options.intra_op_num_threads if options.use_per_session_threads else Settings.threads
    return min(max(int(count), 0), MAX_THREADS)


def _save_as_optimized(model: Model, options: SessionOptions) -> None:
    """Applications load that file at their next start. What ircomp makes of it is in the cache."""
    path = Path(options.optimized_model_filepath)
    source = model.source()
    refusal = "ircomp does not support optimized_model_filepath"
    if path.suffix == ".ort" or options._entries.get("session.save_model_format") == "ORT":
        raise status.Fail(f"{refusal} in the .ort format")
    if model.external and not path.parent.samefile(Path(os.fsdecode(source)).parent):
        raise status.Fail(f"{refusal} outside the folder of the model's external data")
    if isinstance(source, bytes):
        path.write_bytes(source)
    elif not (path.exists() and path.samefile(source)):
        path.write_bytes(Path(source).read_bytes())


class InferenceSession:
    #: Whether its code is kept on disk.
    _is_cached = True

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        **tuning: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"expected a path or bytes, not a {type(path_or_bytes).__name__}")
        source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        # Applications read these private names of ONNX Runtime's class.
        self._model_path = source if isinstance(source, str) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._sess_options = options = sess_options or SessionOptions()
        self._providers = self.get_providers()
        self._provider_options = self.get_provider_options()
        warn_of_absent(providers)

        constants = {name: array.copy() for name, array in options._initializers.items()}
        edits = Edits(dict(options._dims), dict(options._denoted_dims), constants)
        how = {"precision": os.environ.get("IRCOMP_PRECISION") or "f32", "seed": Settings.seed}
        self._model = model = Model(source, edits, _threads(options), how, self._is_cached)
        self._calls = Calls(model)
        self._usual = self._calls.usual
        self._main = None if self._usual is None else self._usual["main"]
        self._input_names = [arg.name for arg in model.inputs]
        self._output_places = {arg.name: place for place, arg in enumerate(model.outputs)}
        self._has_one_output = len(model.outputs) == 1
        if options.optimized_model_filepath:
            _save_as_optimized(model, options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Written for the time that a small call takes: the program checks its own arguments, and
        only a call that it refuses is looked into."""
        results = None
        if self._main is not None and len(input_feed) == len(self._input_names):
            try:
                arguments = map(input_feed.__getitem__, self._input_names)
                if run_options is None:
                    results = self._main(*arguments)
                elif self._usual is not None:
                    results = call(self._usual, list(arguments), run_options)
            except (Error, KeyError):
                pass
        if results is None:
            results = self._calls.results(input_feed, run_options)
        results = [results] if self._has_one_output else [*results]
        if not output_names:
            return results
        try:
            places = self._output_places
            return [results[places[name]] for name in output_names]
        except KeyError as name:
            raise status.InvalidArgument(
                f"there is no output {name}: there are {[*places]}"
            ) from None

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """``callback`` gets the results, ``user_data`` and the text of any error."""

        def run(feed: Mapping[str, Any]) -> None:
            try:
                results = self.run(output_names, feed, run_options)
                problem = ""
            except (status.Status, ValueError) as error:
                results = []
                problem = str(error)
            callback(results, user_data, problem)

        threading.Thread(target=run, args=[dict(input_feed)]).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        try:
            iobinding._run(lambda names, feed: self.run(names, feed, run_options))
        except (status.Status, ValueError) as error:
            raise RuntimeError(str(error)) from None  # As in ONNX Runtime.

    def get_inputs(self) -> list[NodeArg]:
        return list(self._model.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._model.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._model.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        metadata = self._model.metadata
        return metadata._replace(custom_metadata_map=dict(metadata.custom_metadata_map))

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Any = None
    ) -> None:
        warn_of_absent(providers)

    def end_profiling(self) -> str:
        """No file: ONNX's nodes are gone from the code. ``ircomp run --profile`` times that."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def __getstate__(self) -> Any:
        """Applications' subclasses replace it."""
        raise TypeError("cannot pickle an InferenceSession: make one in each process")

    disable_fallback = enable_fallback = set_ep_dynamic_options = ignored
