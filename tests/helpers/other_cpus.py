"""Run code for any target: on this CPU, under qemu from a C caller, in Node, or with AVX-512
and VNNI rewritten for AVX2."""

import platform
import re
import shutil
import subprocess
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import in_node
import numpy as np

from ircomp.backend.library import write_library
from ircomp.dtypes import named_dtype
from ircomp.runtime.description import MAX_INTERFACE_RANK
from ircomp.targets import host_target, parse_target

CALLER = r"""
/* caller LIBRARY: makes the calls that standard input describes, and writes out their results. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

typedef struct { void *data; int64_t sizes[16]; } tensor;
typedef int function(void *, const tensor *, tensor *);

static void *library;
static size_t slack;

static void fail(const char *why) { fprintf(stderr, "%s\n", why); exit(1); }
static void take(void *to, size_t bytes) { if (fread(to, 1, bytes, stdin) != bytes) fail("short input"); }
static int64_t number(void) { int64_t n; take(&n, sizeof n); return n; }
static void *symbol(const char *name) { void *found = dlsym(library, name); if (!found) fail(name); return found; }

/* Memory that ends `slack` bytes before a page that may not be touched. */
static void *guarded(size_t bytes) {
    size_t page = 1 << 16, whole = (bytes + slack + page - 1) / page * page;
    char *start = mmap(0, whole + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + whole, page, PROT_NONE)) fail("out of memory");
    return start + whole - slack - bytes;
}
static void *blob(void) { size_t bytes = number(); void *data = guarded(bytes); take(data, bytes); return data; }
static size_t bytes_of(const tensor *t, const int64_t *form) {
    size_t bytes = form[1];
    for (int axis = 0; axis < form[0]; axis++) bytes *= t->sizes[axis];
    return bytes;
}

int main(int count, char **words) {
    if (count != 2 || !(library = dlopen(words[1], RTLD_NOW))) fail(count != 2 ? "usage" : dlerror());
    const char *(*error)(void *) = symbol("out_context_error");
    void *context = ((void *(*)(int))symbol("out_context_create"))(2);
    if (!context) fail(error(0));
    slack = number();
    for (int64_t calls = number(); calls--;) {
        function *shapes = symbol(blob()), *call = symbol(blob());
        int64_t inputs = number(), outputs = number();
        int64_t (*forms)[3] = blob(); /* Of each result: rank, element bytes, whether allocated. */
        tensor *arguments = calloc(inputs + outputs + 1, sizeof(tensor)), *results = arguments + inputs;
        for (int n = 0; n < inputs; n++) {
            take(arguments[n].sizes, sizeof arguments[n].sizes);
            arguments[n].data = blob();
        }
        if (shapes(context, arguments, results)) fail(error(context));
        for (int n = 0; n < outputs; n++)
            if (!forms[n][2]) results[n].data = guarded(bytes_of(&results[n], forms[n]));
        if (call(context, arguments, results)) fail(error(context));
        for (int n = 0; n < outputs; n++) {
            fwrite(results[n].sizes, sizeof results[n].sizes, 1, stdout);
            fwrite(results[n].data, 1, bytes_of(&results[n], forms[n]), stdout);
        }
    }
    return 0;
}
"""
#: qemu's CPUs, the oldest first, so that an instruction from beyond the target is a fault.
QEMU_CPUS = {
    "Opteron_G1": "x86-64",
    "Nehalem": "x86-64-v2",
    "Haswell": "x86-64-v3",
    "cortex-a53": "armv8-a",
    "neoverse-n1": "armv8.2-a+dotprod+fp16",
    "max,sve=off": "armv8.6-a+fp16",
}


class Unavailable(Exception):
    """Says what this machine lacks."""


def covers(cpu, target):
    return cpu.arch == target.arch and cpu.features >= target.features


def _tool(name):
    if not shutil.which(name):
        raise Unavailable(f"{name} is not installed")
    return name


@cache
def caller_program(arch):
    """The caller's bytes."""
    compiler = _tool("gcc" if arch == platform.machine() else f"{arch}-linux-gnu-gcc")
    with tempfile.TemporaryDirectory() as folder:
        command = [compiler, "-xc", "-", "-ldl", "-o", f"{folder}/caller"]
        subprocess.run(command, input=CALLER.encode(), check=True)
        return Path(folder, "caller").read_bytes()


def _words(*numbers):
    return np.array(numbers, np.int64).tobytes()


def _blob(raw):
    return _words(len(raw)) + raw


def _request(entry, arguments):
    ports = entry.signature.results
    forms = [
        _words(len(port.shape), named_dtype(port.dtype).itemsize, allocated)
        for port, allocated in zip(ports, entry.allocated)
    ]
    for kind in ("shapes", "call"):
        yield _blob(f"out_{kind}_{entry.signature.name}\0".encode())
    yield _words(len(arguments), len(ports)) + _blob(b"".join(forms))
    for array in arguments:
        yield _words(*array.shape).ljust(8 * MAX_INTERFACE_RANK, b"\0") + _blob(array.tobytes())


def caller_input(entries, calls, slack=0):
    """What makes the caller run each ``(function, arguments)``."""
    named = {entry.signature.name: entry for entry in entries}
    requests = [part for name, given in calls for part in _request(named[name], given)]
    return b"".join([_words(slack, len(calls)), *requests])


def caller_results(entries, calls, output):
    ports, position = {entry.signature.name: entry.signature.results for entry in entries}, 0

    def result(port):
        nonlocal position
        shape = np.frombuffer(output, np.int64, len(port.shape), position)
        start = position + 8 * MAX_INTERFACE_RANK
        array = np.frombuffer(output, named_dtype(port.dtype), int(shape.prod()), start)
        position = start + array.nbytes
        return array.reshape(shape)

    return [[result(port) for port in ports[name]] for name, _ in calls]


def call_from_c(generated, calls, cpu=None):
    """The results of each ``(function, arguments)``, on qemu's ``cpu`` or else on the host."""
    arch, entries = generated.variants[0].target.arch, generated.variants[0].entries
    root = [] if arch == platform.machine() else ["-L", f"/usr/{arch}-linux-gnu"]
    emulator = [_tool(f"qemu-{arch}"), *root, "-cpu", cpu] if cpu else []
    # qemu's vmaskmov reads the masked lanes too, even of vectors that are wholly past the end.
    given = caller_input(entries, calls, 4096 if cpu and arch == "x86_64" else 0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "caller").write_bytes(caller_program(arch))
        Path(folder, "caller").chmod(0o700)
        write_library(generated, Path(folder, "out.so"))
        command = [*emulator, "./caller", "./out.so"]
        done = subprocess.run(command, input=given, capture_output=True, cwd=folder)
    if done.returncode:
        raise RuntimeError(f"status {done.returncode}: {done.stderr.decode()[-300:]}")
    return caller_results(entries, calls, done.stdout)


# The x86 intrinsics in plain LLVM IR, from the "Operation" sections of Intel's manual.


def _every(lanes, step, first):
    return f"<{lanes} x i32> <{', '.join(f'i32 {first + step * n}' for n in range(lanes))}>"


def _integer_dot(lanes, k, extensions, total):
    """Lane ``i`` is ``total`` plus the products of elements ``k * i`` to ``k * i + k - 1``."""
    narrow, wide = f"<{lanes * k} x i{32 // k}>", f"<{lanes * k} x i32>"
    for name, extension in zip("ab", extensions):
        yield f"%{name}.wide = {extension} {narrow} %{name} to {wide}"
    yield f"%products = mul {wide} %a.wide, %b.wide"
    for n in range(k):
        yield f"%part{n} = shufflevector {wide} %products, {wide} poison, {_every(lanes, k, n)}"
        yield f"%total{n} = add <{lanes} x i32> {total}, %part{n}"
        total = f"%total{n}"
    yield f"ret <{lanes} x i32> {total}"


def _saturated_pairs():
    """Unsigned ``a`` times signed ``b``, added in pairs with saturation."""
    yield "%a.wide = zext <64 x i8> %a to <64 x i16>"
    yield "%b.wide = sext <64 x i8> %b to <64 x i16>"
    yield "%products = mul <64 x i16> %a.wide, %b.wide"
    for n in range(2):
        yield f"%part{n} = shufflevector <64 x i16> %products, <64 x i16> poison, {_every(32, 2, n)}"
    yield "%sums = call <32 x i16> @llvm.sadd.sat.v32i16(<32 x i16> %part0, <32 x i16> %part1)"
    yield "ret <32 x i16> %sums"


def _shuffled_bytes():
    """Each 128 bits of ``a`` are a table for those of ``b``."""
    halves = [_every(32, 1, first) for first in (0, 32)]
    for n, half in enumerate(halves):
        for name in "ab":
            yield f"%{name}{n} = shufflevector <64 x i8> %{name}, <64 x i8> poison, {half}"
        yield f"%r{n} = call <32 x i8> @llvm.x86.avx2.pshuf.b(<32 x i8> %a{n}, <32 x i8> %b{n})"
    yield f"%r = shufflevector <32 x i8> %r0, <32 x i8> %r1, {_every(64, 1, 0)}"
    yield "ret <64 x i8> %r"


def _bf16_dot():
    """The odd elements are added first. The instruction also flushes denormals."""
    total, floats = "%c", "<16 x float>"
    for name in "ab":
        yield f"%{name}.pairs = bitcast <32 x bfloat> %{name} to <16 x i32>"
        yield f"%{name}.odd.bits = and <16 x i32> %{name}.pairs, splat (i32 -65536)"
        yield f"%{name}.even.bits = shl <16 x i32> %{name}.pairs, splat (i32 16)"
    for half in ("odd", "even"):
        for name in "ab":
            yield f"%{name}.{half} = bitcast <16 x i32> %{name}.{half}.bits to {floats}"
        operands = f"{floats} %a.{half}, {floats} %b.{half}, {floats} {total}"
        yield f"%{half} = call {floats} @llvm.fma.v16f32({operands})"
        total = f"%{half}"
    yield f"ret {floats} {total}"


def _scalef():
    """``a * 2**floor(b)``, rounded once, with ``c`` where the mask is clear."""
    yield """
      %floor = call <16 x float> @llvm.floor.v16f32(<16 x float> %b)
      %n = call <16 x i64> @llvm.fptosi.sat.v16i64.v16f32(<16 x float> %floor)
      %low = call <16 x i64> @llvm.smax.v16i64(<16 x i64> %n, <16 x i64> splat (i64 -400))
      %both = call <16 x i64> @llvm.smin.v16i64(<16 x i64> %low, <16 x i64> splat (i64 400))
      %biased = add <16 x i64> %both, splat (i64 1023)
      %bits = shl <16 x i64> %biased, splat (i64 52)
      %power = bitcast <16 x i64> %bits to <16 x double>
      %wide = fpext <16 x float> %a to <16 x double>
      %exact = fmul <16 x double> %wide, %power
      %rounded = fptrunc <16 x double> %exact to <16 x float>
      %nan = fcmp uno <16 x float> %b, %b
      %scaled = select <16 x i1> %nan, <16 x float> %b, <16 x float> %rounded
      %lanes = bitcast i16 %mask to <16 x i1>
      %result = select <16 x i1> %lanes, <16 x float> %scaled, <16 x float> %c
      ret <16 x float> %result"""


#: The names of each intrinsic's parameters, and its body.
_EMULATIONS = {
    name: (parameters.split(), "\n".join(lines))
    for name, parameters, lines in [
        ("vpdpbusd.256", "c a b", _integer_dot(8, 4, ("zext", "sext"), "%c")),
        ("vpdpbusd.512", "c a b", _integer_dot(16, 4, ("zext", "sext"), "%c")),
        ("vpdpwssd.256", "c a b", _integer_dot(8, 2, ("sext", "sext"), "%c")),
        ("vpdpwssd.512", "c a b", _integer_dot(16, 2, ("sext", "sext"), "%c")),
        ("pmaddw.d.512", "a b", _integer_dot(16, 2, ("sext", "sext"), "zeroinitializer")),
        ("pmaddubs.w.512", "a b", _saturated_pairs()),
        ("pshuf.b.512", "a b", _shuffled_bytes()),
        ("dpbf16ps.512", "c a b", _bf16_dot()),
        ("mask.scalef.ps.512", "a b c mask rounding", _scalef()),
    ]
}
_INTRINSIC = re.compile(r"@llvm\.x86\.avx512\w*\.")
#: The kernels' empty assembly statements, which name registers.
_PIN = re.compile(r'call (<.*>) asm sideeffect "", ".*"\(<.*> (\S+)\)')


def rewritten_for_avx2(generated):
    """The same functions with the same vectors, which LLVM splits. Only the intrinsics differ."""
    (variant,) = generated.variants
    plain = (_PIN.sub(r"bitcast \1 \2 to \1", text) for text in variant.definitions)
    definitions = [_INTRINSIC.sub("@emulated.", text) for text in plain]
    for declaration in filter(_INTRINSIC.search, generated.declarations.values()):
        found = re.fullmatch(rf"declare (.*) {_INTRINSIC.pattern}(.*)\((.*)\)", declaration)
        result, name, types = found.groups()
        names, body = _EMULATIONS[name]
        listed = ", ".join(f"{t} %{n}" for t, n in zip(types.split(", "), names, strict=True))
        definitions.append(f"define internal {result} @emulated.{name}({listed}) #0 {{\n{body}\n}}")
    target = replace(variant.target, features=parse_target("x86-64-v3").features)
    return replace(generated, variants=[replace(variant, target=target, definitions=definitions)])


def run_somewhere(generated, calls):
    """Like ``call_from_c``, on the most faithful machine that there is for the code's target."""
    target = generated.variants[0].target
    if target.arch == "wasm32":
        if in_node.MISSING:
            raise Unavailable(in_node.MISSING)
        return in_node.call_in_node(generated, calls)
    if covers(host_target(), target):
        return call_from_c(generated, calls)
    for cpu, name in QEMU_CPUS.items():
        if covers(parse_target(name), target):
            return call_from_c(generated, calls, cpu)
    return run_somewhere(rewritten_for_avx2(generated), calls)
