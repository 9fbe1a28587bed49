"""A case is a folder: a model, input_N.npy, expected_N.npy, and case.json with its tolerances."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from common import ort_session


def generator_for(name: str, seed: int) -> np.random.Generator:
    """Seeded by name, so that adding a case changes no other."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def write_case(
    folder: Path, inputs: Iterable, expected: Iterable, rtol: float, atol: float
) -> None:
    """All but the model."""
    folder.mkdir(parents=True, exist_ok=True)
    for stem, arrays in (("input", inputs), ("expected", expected)):
        for number, array in enumerate(arrays):
            np.save(folder / f"{stem}_{number}.npy", array)
    settings = {"function": "main", "rtol": rtol, "atol": atol}
    (folder / "case.json").write_text(json.dumps(settings) + "\n")


def write_model_case(folder: Path, inputs: Iterable, expected: np.ndarray, share: float) -> None:
    """With a tolerance of that share of the largest expected value."""
    write_case(folder, inputs, [expected], 0.0, share * float(abs(expected).max()))


def by_onnxruntime(model: Path | bytes, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Graph optimizations are off, since they change how quantized graphs round."""
    return ort_session(model, threads=1, optimizes=False).run(None, dict(inputs))


def find_cases(paths: Iterable[Path]) -> list[Path]:
    return [found.parent for path in paths for found in sorted(path.rglob("case.json"))]


def source_of(case: Path) -> Path:
    """What ircomp is given: the ONNX file, else the MLIR text, else the folder as a checkpoint."""
    files = (case / name for name in ("model.onnx", "model.mlir"))
    return next(filter(Path.exists, files), case)


def settings_of(case: Path) -> dict:
    return json.loads((case / "case.json").read_text())


def function_of(case: Path) -> str:
    return settings_of(case).get("function", "main")


def arrays(case: Path, stem: str) -> list[np.ndarray]:
    return [np.load(case / f"{stem}_{n}.npy") for n in range(len([*case.glob(f"{stem}_*.npy")]))]


def compare(case: Path, results: list[np.ndarray]) -> None:
    settings = settings_of(case)
    for got, expected in zip(results, arrays(case, "expected"), strict=True):
        assert got.shape == expected.shape, f"the shape is {got.shape}, not {expected.shape}"
        if expected.dtype.kind in "fc":
            np.testing.assert_allclose(got, expected, settings["rtol"], settings["atol"])
        else:
            np.testing.assert_array_equal(got.view(expected.dtype), expected)
