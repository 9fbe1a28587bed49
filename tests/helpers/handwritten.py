"""Functions written in LLVM IR, which reach corners of the runtime that no program can aim at."""

import numpy as np

from ircomp.backend.generated import Entry, Generated, Variant
from ircomp.errors import Error, Location
from ircomp.ir.data import Held
from ircomp.runtime.signature import Port, Signature
from ircomp.targets import Options, host_target, parse_target

LINE = " " * 500 + 'cf.assert %ok, "not a number"' + " " * 500
FAILURE = Error('not a "number" \\ é', Location("model.ir", 3, 501, LINE))
VECTOR = Port("x", "f32", "float32", ("s0",), True)
NUMBER = Port("n", "i64", "int64", (), False)
UNKNOWN = Port("y", "i8", "int8", (None,), True)

# Words 0 and 1 of the first argument and of the first result: data, and the first size.
OPENING = """
  %in = load ptr, ptr %arguments
  %out = load ptr, ptr %results
  %in.size = getelementptr i64, ptr %arguments, i64 1
  %out.size = getelementptr i64, ptr %results, i64 1
"""
SAME_SIZE = "%size = load i64, ptr %in.size  store i64 %size, ptr %out.size"
# Adds scale * x[i] to a zeroed result, so that a task that runs twice or never is seen.
TASK = """
define internal i32 @task.{n}(ptr %closure, i64 %i, ptr %scratch) #{n} {{
  %pair = load [2 x ptr], ptr %closure
  %in = extractvalue [2 x ptr] %pair, 0
  %out = extractvalue [2 x ptr] %pair, 1
  %x.at = getelementptr float, ptr %in, i64 %i
  %y.at = getelementptr float, ptr %out, i64 %i
  %x = load float, ptr %x.at
  store volatile float %x, ptr %scratch
  %weights = call ptr @rt.weights()
  %scale.at = getelementptr i8, ptr %weights, i64 {scale}
  %scale = load float, ptr %scale.at
  %kept = load volatile float, ptr %scratch
  %same = call float @fmodf(float %kept, float 0x47EFFFFFE0000000)
  %y = fmul float %same, %scale
  atomicrmw fadd ptr %y.at, float %y monotonic
  %nan = fcmp uno float %x, %x
  %status = select i1 %nan, i32 4, i32 0
  ret i32 %status
}}"""
SCALE = f"""{SAME_SIZE}
  %bytes = mul i64 %size, 4
  call void @llvm.memset.p0.i64(ptr %out, i8 0, i64 %bytes, i1 false)
  %counters = call ptr @rt.counters(ptr %context)
  atomicrmw add ptr %counters, i64 %size monotonic
  %closure = alloca [2 x ptr]
  %second = getelementptr ptr, ptr %closure, i64 1
  store ptr %in, ptr %closure
  store ptr %out, ptr %second
  %status = call i32 @rt.parallel(ptr %context, ptr @task.{{n}}, ptr %closure, i64 %size, i64 4, i1 false)
  ret i32 %status"""
RESERVE = """
  %bytes = load i64, ptr %in
  %buffer = call ptr @rt.buffers(ptr %context)
  %room = call i1 @rt.reserve(ptr %buffer, i64 %bytes)
  %data = load i64, ptr %buffer
  store i64 %data, ptr %out
  %status = select i1 %room, i32 0, i32 1
  ret i32 %status"""
# n sevens in memory of the library's; it fails after allocating when n is 13.
SEVENS = """
  %size = load i64, ptr %in
  %data = call ptr @rt.allocate(i64 %size)
  %null = icmp eq ptr %data, null
  br i1 %null, label %refused, label %fill
refused:
  ret i32 1
fill:
  store ptr %data, ptr %results
  store i64 %size, ptr %out.size
  call void @llvm.memset.p0.i64(ptr %data, i8 7, i64 %size, i1 false)
  %unlucky = icmp eq i64 %size, 13
  %status = select i1 %unlucky, i32 4, i32 0
  ret i32 %status"""
QUERIED = "%size = load i64, ptr %in  store i64 %size, ptr %out.size  ret i32 0"
#: Arguments, result, whether it is allocated, and the bodies of the query and of the call.
FUNCTIONS = {
    "scale": ((VECTOR,), VECTOR, False, f"{SAME_SIZE} ret i32 0", SCALE),
    "variant": ((), NUMBER, False, "ret i32 0", "store i64 {n}, ptr %out  ret i32 0"),
    "threads": ((), NUMBER, False, "ret i32 0", "%t = call i64 @rt.threads(ptr %context)  store i64 %t, ptr %out  ret i32 0"),
    "reserve": ((NUMBER,), NUMBER, False, "ret i32 0", RESERVE),
    "sevens": ((NUMBER,), UNKNOWN, True, "store i64 -1, ptr %out.size  ret i32 0", SEVENS),
    "unset": ((NUMBER,), UNKNOWN, False, QUERIED, QUERIED),
}  # fmt: skip


def handwritten(*targets, scale=2.0, names=(), **options):
    """``names`` replace those of the first functions."""
    generated = Generated(Options(host_target(), **options), buffers=1, counters=1)
    generated.errors.append(FAILURE)
    generated.declarations["fmodf"] = "declare float @fmodf(float, float)"
    generated.declarations["rt.weights"] = "declare ptr @rt.weights()"
    generated.weights.add(Held(np.arange(5000, dtype=np.int8)), 8)
    offset = generated.weights.add(Held(np.float32([scale])), 32)
    for n, target in enumerate(targets or ["host"]):
        variant = Variant(parse_target(target), definitions=[TASK.format(n=n, scale=offset)])
        for number, (name, (arguments, result, allocated, *bodies)) in enumerate(FUNCTIONS.items()):
            shapes, call = f"{name}.shapes.{n}", f"{name}.call.{n}"
            public = names[number] if number < len(names) else name
            signature = Signature(public, arguments, (result,))
            variant.entries.append(Entry(signature, (allocated,), call, shapes))
            variant.definitions += [
                f"define internal i32 @{symbol}(ptr %context, ptr %arguments, ptr %results) #{n}"
                f"{{ {OPENING} {body.format(n=n)} }}"
                for symbol, body in zip((shapes, call), bodies)
            ]
        generated.variants.append(variant)
    return generated
