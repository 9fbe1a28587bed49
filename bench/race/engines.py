"""How each engine is built for a case folder.

IREE runs under four sets of flags, since none is best, or compiles, everywhere; its modules are
cached beside the case. ircomp, `ort` (ONNX Runtime) and `openvino` take the case's model.onnx;
ircomp takes model.mlir where there is none. `library` is the call that a user of PyTorch or ONNX
Runtime would write for a kernel case, on weights of the same shape. `numpy` is OpenBLAS.

Under `bf16`, OpenVINO is allowed that type. Under `int8`, it and ONNX Runtime take the model as
ONNX Runtime's dynamic quantizer writes it.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cases import source_of
from common import IRCOMP, ort_session

IREE_HOST = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-llvmcpu-stack-allocation-limit=1048576",
    "--iree-input-demote-f64-to-f32=false",
]
IREE_FLAGS = {
    "iree-o0-dt": ["--iree-opt-data-tiling"],
    "iree": ["--iree-opt-level=O3"],
    "iree-dt": ["--iree-opt-level=O3", "--iree-opt-data-tiling"],
    "iree-dt-uk": [
        "--iree-opt-level=O3",
        "--iree-global-opt-data-tiling",
        "--iree-llvmcpu-enable-ukernels=all",
        "--iree-global-opt-use-im2col-for-convs",
    ],
}


@dataclass
class Job:
    folder: Path
    function: str
    inputs: list[np.ndarray]
    threads: int
    target: str
    precision: str


Call = Callable[[], Any]
#: None where the engine does not take such a case.
Built = Call | None


def build_ircomp(job: Job, skipped: Sequence[str] = ()) -> tuple[Call, float]:
    """The call, and the seconds of `ircomp compile`."""
    import ircomp

    flags = ["--target", job.target, "--precision", job.precision]
    flags += [f"--skip={name}" for name in skipped]
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "model.so")
        command = [*IRCOMP, "compile", source_of(job.folder), "-o", library, *flags]
        start = time.perf_counter()
        subprocess.run(command, check=True)
        seconds = time.perf_counter() - start
        function = ircomp.load(library, threads=job.threads)[job.function]
    return lambda: function(*job.inputs), seconds


def build_iree(engine: str, job: Job) -> Built:
    source, vmfb = job.folder / "model.mlir", job.folder / f"{engine}.vmfb"
    if job.precision != "f32" or not source.exists():
        return None
    import iree.runtime as rt

    if not vmfb.exists() or vmfb.stat().st_mtime < source.stat().st_mtime:
        tool = Path(sys.executable).with_name("iree-compile")
        flags = [*IREE_HOST, *IREE_FLAGS[engine], "-o", vmfb]
        subprocess.run([tool, source, *flags], check=True, capture_output=True)
    config = rt.Config("local-sync" if job.threads == 1 else "local-task")
    module = rt.load_vm_module(rt.VmModule.mmap(config.vm_instance, str(vmfb)), config)
    signed = [x.view(x.dtype.str.replace("u", "i")) for x in job.inputs]
    arrays = [rt.asdevicearray(config.device, x) for x in signed]
    return lambda: module[job.function](*arrays)


def onnx_call(model: Path | bytes, job: Job, inputs: list[np.ndarray]) -> Call:
    runner = ort_session(model, job.threads)
    feed = {arg.name: x for arg, x in zip(runner.get_inputs(), inputs, strict=True)}
    return lambda: runner.run(None, feed)


def onnx_file(job: Job) -> Path | None:
    model, quantized = job.folder / "model.onnx", job.folder / "quantized.onnx"
    if not model.exists() or job.precision != "int8":
        return model if model.exists() else None
    if not quantized.exists():
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        graph = onnx.load(model)
        del graph.graph.value_info[:]  # Stale shapes stop the quantizer.
        quantize_dynamic(graph, quantized, ["MatMul", "Gemm"], per_channel=True, reduce_range=True)
    return quantized


def build_ort(job: Job) -> Built:
    return onnx_call(model, job, job.inputs) if (model := onnx_file(job)) else None


def build_openvino(job: Job) -> Built:
    if not (model := onnx_file(job)):
        return None
    import openvino

    floats = "bf16" if job.precision == "bf16" else "f32"  # Left alone, it would choose bf16.
    options = {"INFERENCE_NUM_THREADS": job.threads, "INFERENCE_PRECISION_HINT": floats}
    request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()
    return lambda: request.infer(job.inputs, share_outputs=True)[0]


def build_i4_library(job: Job) -> Built:
    """ONNX Runtime's MatMulNBits in f32 arithmetic, 4096 columns."""
    from onnx import TensorProto, helper, numpy_helper

    _, rows, groups, size = job.inputs[0].shape
    rng, n, k = np.random.default_rng(0), 4096, groups * size
    weights = {
        "q": rng.integers(0, 256, (n, groups, size // 2), dtype=np.uint8),
        "scale": rng.random(n * groups, dtype=np.float32),
        "point": rng.integers(0, 256, n * groups // 2, dtype=np.uint8),
    }
    attributes = {"K": k, "N": n, "bits": 4, "block_size": size, "domain": "com.microsoft"}
    node = helper.make_node("MatMulNBits", ["x", *weights], ["y"], **attributes)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    constants = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "i4", [x], [y], constants)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    return onnx_call(model.SerializeToString(), job, [job.inputs[0].reshape(rows, k)])


def build_library(job: Job) -> Built:
    if job.folder.name.startswith("i4_"):
        return build_i4_library(job)
    import torch
    from torch.nn import functional

    torch.set_num_threads(job.threads)
    x, *rest = map(torch.from_numpy, job.inputs)
    up, down, square = torch.randn(384, 1536), torch.randn(1536, 384), torch.randn(384, 384)
    bias, filters = torch.randn(1536), torch.randn(128, 128, 3, 3)
    calls = {
        "matmul_f32": lambda: x @ rest[0],
        "matmul_i8": lambda: torch._int_mm(x, rest[0]),
        "mlp": lambda: torch.addmm(bias, x, up).relu_() @ down,
        "split_heads": lambda: (
            torch.addmm(bias[:384], x, square).view(-1, 12, 32).transpose(0, 1).contiguous()
        ),
        "unary_producers": lambda: x.exp() @ rest[0].exp(),
        "attention": lambda: functional.scaled_dot_product_attention(
            *(t[None] for t in (x, *rest)), scale=1.0
        ),
        "convolution": lambda: functional.conv2d(x, filters, padding=1),
    }
    return calls.get(job.folder.name)


def build_numpy(job: Job) -> Built:
    if job.folder.name != "matmul_f32":
        return None
    from threadpoolctl import threadpool_limits

    threadpool_limits(job.threads, "blas")
    return lambda: job.inputs[0] @ job.inputs[1]


PEERS: dict[str, Callable[[Job], Built]] = {
    **{engine: partial(build_iree, engine) for engine in IREE_FLAGS},
    "ort": build_ort,
    "openvino": build_openvino,
    "library": build_library,
    "numpy": build_numpy,
}
