"""Run WebAssembly modules in Node, through the loaders that are written beside them."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from ircomp.backend.formats import lld
from ircomp.backend.library import write_library
from ircomp.dtypes import named_dtype

#: Why nothing can be run, or None.
MISSING = lld.missing() or (None if shutil.which("node") else "node is not installed")
_ARRAYS = {"f4": "Float32", "f8": "Float64", "i8": "BigInt64", "u8": "BigUint64"}
_CALLER = """
const model = await load();
const results = given.map(([name, inputs]) => model.functions[name](inputs.map(
  ([array, shape, hex]) => {
    const bytes = new Uint8Array(Buffer.from(hex, "hex"));
    return { data: new globalThis[array](bytes.buffer), shape };
  })));
return results.map((named) => Object.values(named).map(
  ({ data, shape }) => [shape, Buffer.from(data.buffer).toString("hex")]));
"""


def evaluate(module, body, given=None, flags=()):
    """What an async function with this body returns. It sees ``load``, ``given`` and ``assert``."""
    script = f"""
    import load from {json.dumps(module.with_suffix(".mjs").as_uri())};
    import assert from "node:assert/strict";
    import {{ json }} from "node:stream/consumers";
    const given = await json(process.stdin);
    console.log(JSON.stringify(await (async () => {{ {body} }})() ?? null));
    """
    command = ["node", *flags, "--input-type=module", "--eval", script]
    done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-1500:])
    return json.loads(done.stdout)


def _encoded(array):
    dtype = array.dtype
    if dtype.kind == "c":
        dtype = array.real.dtype
    integers = f"{'Int' if dtype.kind == 'i' else 'Uint'}{8 * dtype.itemsize}"
    return f"{_ARRAYS.get(dtype.str[1:], integers)}Array", array.shape, array.tobytes().hex()


def call_in_node(generated, calls):
    """The results of each ``(function, arguments)``."""
    ports = {x.signature.name: x.signature.results for x in generated.variants[0].entries}
    with tempfile.TemporaryDirectory() as folder:
        write_library(generated, module := Path(folder, "out.wasm"))
        given = [(name, list(map(_encoded, arguments))) for name, arguments in calls]
        returned = evaluate(module, _CALLER, given)
    return [
        [
            np.frombuffer(bytes.fromhex(data), named_dtype(port.dtype)).reshape(shape)
            for port, (shape, data) in zip(ports[name], results, strict=True)
        ]
        for (name, _), results in zip(calls, returned, strict=True)
    ]
