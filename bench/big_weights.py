"""Compile a model with 4 GiB of weights, and watch the compiler's anonymous memory.

    python bench big-weights FOLDER [--precision int8]

The model looks tokens up in an embedding of 1 GiB, passes them through 24 matrices of 128 MiB, and
multiplies by the embedding again. The folder needs 8 GiB. The exit status is 1 if compiling takes
more than 1 GiB, or if the library's result is not NumPy's.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import ircomp

WORDS, WIDTH, HIDDEN, LAYERS = 65536, 4096, 8192, 12
TOKENS = np.array([0, 12345, WORDS - 1])
LIMIT = 1 << 30
#: Of the result's norm. The errors of 25 products add up.
TOLERANCES = {"f32": 1e-4, "bf16": 0.03, "int8": 0.15, "int4": 0.6}


def write_model(folder: Path) -> np.ndarray:
    """Returns the logits of ``TOKENS``."""
    rng, tensors = np.random.default_rng(0), []

    def weight(name: str, rows: int, columns: int) -> np.ndarray:
        array = rng.random((rows, columns), np.float32)
        array -= 0.5
        array *= (12 / rows) ** 0.5
        tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=onnx.TensorProto.FLOAT)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="weights")
        tensor.external_data.add(key="offset", value=str(file.tell()))
        tensors.append(tensor)
        array.tofile(file)
        return array

    with open(folder / "weights", "wb") as file:
        table = weight("table", WORDS, WIDTH)
        nodes, x = [helper.make_node("Gather", ["table", "tokens"], ["x0"])], table[TOKENS]
        for n, (rows, columns) in enumerate(itertools.pairwise([WIDTH, HIDDEN] * LAYERS + [WIDTH])):
            x = x @ weight(f"w{n}", rows, columns)
            nodes.append(helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]))
    nodes.append(helper.make_node("Gemm", [f"x{2 * LAYERS}", "table"], ["logits"], transB=1))
    tokens = helper.make_tensor_value_info("tokens", onnx.TensorProto.INT64, ["length"])
    graph = helper.make_graph(nodes, "big", [tokens], [onnx.ValueInfoProto(name="logits")], tensors)
    onnx.save(helper.make_model(graph), folder / "model.onnx")
    return x @ table.T


def peak_memory(command: list[str]) -> int:
    """Anonymous bytes, sampled a hundred times a second."""
    child, peak = subprocess.Popen(command), 0
    while child.poll() is None:
        found = re.search(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{child.pid}/status").read_text())
        peak = max(peak, int(found[1]) << 10 if found else 0)
        time.sleep(0.01)
    if child.returncode:
        sys.exit(child.returncode)
    return peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", choices=TOLERANCES, action="append")
    args, is_good = parser.parse_args(), True
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        folder = Path(name)
        expected, library = write_model(folder), folder / "model.so"
        print(f"{(folder / 'weights').stat().st_size / 2**30:.2f} GiB of weights")
        for precision in args.precision or ["f32"]:
            command = [sys.executable, "-m", "ircomp", "compile", str(folder / "model.onnx")]
            start = time.perf_counter()
            peak = peak_memory([*command, "-o", str(library), "--precision", precision])
            seconds = time.perf_counter() - start
            found = ircomp.load(library)["main"](TOKENS)
            error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
            size = library.stat().st_size >> 20
            print(
                f"{precision}: {peak >> 20} MiB of anonymous memory, {seconds:.1f} s, "
                f"a library of {size} MiB, a relative error of {error:.1e}",
                flush=True,
            )
            is_good &= peak < LIMIT and error < TOLERANCES[precision]
    return int(not is_good)


if __name__ == "__main__":
    sys.exit(main())
