"""Libraries, object files and headers, seen from C and C++."""

import os
import platform
import re
import resource
import shutil
import subprocess

import numpy as np
import pytest
from handwritten import FAILURE, handwritten

from ircomp import Error
from ircomp.backend.generated import Weights
from ircomp.backend.library import write_library
from ircomp.backend.outputs import check_output
from ircomp.ir.data import Held
from ircomp.runtime.library import load

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
CALLER = r"""
#include <stdio.h>
#include "out.h"

int main(void) {
    float x[100], y[100], sum = 0;
    int64_t number = 3, variant;
    ircomp_tensor in = {x, {100}}, out = {0, {0}};
    out_context *context = out_context_create(3);
    if (!context) return puts(out_context_error(0)) < 0;
    if (out_interface_version() != IRCOMP_INTERFACE_VERSION || *out_description() != '{') return 1;
    for (int i = 0; i < 100; i++) x[i] = (float)i;
    if (out_shapes_scale(context, &in, &out) || out.sizes[0] != 100) return 2;
    out.data = y;
    for (int i = 0; i < 50; i++) if (out_call_scale(context, &in, &out)) return 3;
    for (int i = 0; i < 100; i++) sum += y[i];

    in.data = &number;
    if (out_shapes_sevens(context, &in, &out) || out.sizes[0] != -1) return 4;
    if (out_call_sevens(context, &in, &out) || ((int8_t *)out.data)[2] != 7) return 5;
    out_result_free(out.data);
    number = 13;
    if (out_call_sevens(context, &in, &out) != 4 || out.data) return 6;
    const char *message = out_context_error(context);

    out.data = &variant;
    if (out_call_variant(context, 0, &out) || *out_context_error(context)) return 7;
    printf("%g; variant %d; %s\n", sum, (int)variant, message);
    out_context_destroy(context);
    out_context_destroy(0);
    return 0;
}
"""


def answer(variant=0):
    return f"9900; variant {variant}; model.ir:3:501: {FAILURE.message}\n"


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def gcc(arch):
    return tool("gcc" if arch == platform.machine() else f"{arch}-linux-gnu-gcc")


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8", timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def build(folder, compiler, *inputs, source=CALLER, language=("-xc", "-std=c99")):
    (folder / "caller.c").write_text(source)
    run(compiler, *STRICT, *language, "caller.c", "-xnone", *inputs, "-o", "caller", cwd=folder)


def emulated(folder, arch, cpu):
    root = [] if arch == platform.machine() else ["-L", f"/usr/{arch}-linux-gnu"]
    return run(tool(f"qemu-{arch}"), *root, "-cpu", cpu, "./caller", cwd=folder)


@pytest.mark.parametrize("linker", ["bfd", "lld"])
def test_a_c_caller(tmp_path, linker):
    tool(f"ld.{linker}")
    write_library(handwritten(), tmp_path / "out.so")
    assert sorted(os.listdir(tmp_path)) == ["out.h", "out.so"]
    build(tmp_path, tool("gcc"), "./out.so", f"-fuse-ld={linker}", "-Wl,--fatal-warnings")
    assert run("./caller", cwd=tmp_path) == answer()
    dynamic = run(tool("readelf"), "-dW", "--dyn-syms", "out.so", cwd=tmp_path)
    needed = set(re.findall(r"Shared library: \[(.*)\]", dynamic))
    assert needed == {"libc.so.6", "libm.so.6", "libpthread.so.0"}
    exported = re.findall(r"GLOBAL DEFAULT +\d+ (.*)", dynamic)
    assert exported and all(name.startswith("out_") for name in exported)


def test_two_object_files_in_one_cpp_program(tmp_path):
    write_library(handwritten(), tmp_path / "out.o")
    write_library(handwritten(scale=5), tmp_path / "other.o")
    source = CALLER.replace(
        "int main(void) {",
        """#include "other.h"
        int main(void) {
            float one = 1, five = 0;
            ircomp_tensor from = {&one, {1}}, to = {&five, {0}};
            other_context *other = other_context_create(0);
            if (other_call_scale(other, &from, &to) || five != 5) return 9;
            other_context_destroy(other);""",
    )
    inputs = "out.o", "other.o", "-pthread", "-fsanitize=leak"
    build(tmp_path, tool("g++"), *inputs, source=source, language=["-xc++"])
    assert run("./caller", cwd=tmp_path) == answer()


def test_physical_cores_and_a_cpu_quota_limit_the_default_threads(tmp_path):
    write_library(handwritten(), tmp_path / "out.o")
    # Its arguments are the names and contents of all the files that it can open.
    source = r"""
    #define _POSIX_C_SOURCE 200809L
    #include <stdio.h>
    #include <string.h>
    #include "out.h"
    static char **files;
    FILE *__wrap_fopen(const char *path, const char *mode) {
        for (char **file = files; *file; file += 2)
            if (!strcmp(path, *file)) return fmemopen(file[1], strlen(file[1]), mode);
        return NULL;
    }
    int main(int count, char **arguments) {
        int64_t threads;
        ircomp_tensor result = {&threads, {0}};
        files = arguments + (count > 0);
        return out_call_threads(out_context_create(0), 0, &result) || !printf("%d", (int)threads);
    }"""
    build(tmp_path, tool("gcc"), "out.o", "-lm", "-pthread", "-Wl,--wrap=fopen", source=source)
    cores = len(os.sched_getaffinity(0))

    def v2(group, time):
        return [f"/sys/fs/cgroup{group}/cpu.max", f"{time} 100000\n"]

    def v1(group, time):
        stem = f"/sys/fs/cgroup/cpu{group}/cpu.cfs"
        return [f"{stem}_quota_us", f"{time}\n", f"{stem}_period_us", "100000\n"]

    in_v2 = ["/proc/self/cgroup", "0::/a/b\n"]
    in_v1 = ["/proc/self/cgroup", "5:cpuset:/other\n4:cpuacct,cpu:/a/b\n0::/other\n"]
    for limit, member, unlimited in [(v2, in_v2, "max"), (v1, in_v1, -1)]:
        for files, threads in [
            (limit("", unlimited), cores),
            (limit("", 50000), 1),
            (limit("", 150000), min(cores, 2)),
            (member + limit("", 100000), 1),
            (member + limit("/a/b", 100000), 1),
            (member + limit("/a/b", unlimited) + limit("/a", 100000) + limit("", 800000), 1),
            (member + limit("/other", 100000), cores),
        ]:
            assert run("./caller", *files, cwd=tmp_path) == str(threads), files
    cpus = sorted(os.sched_getaffinity(0))
    for siblings, threads in [("{first}-{last}", 1), ("{own},{beyond}", cores)]:
        files = []
        for cpu in cpus:
            listed = siblings.format(first=cpus[0], last=cpus[-1], own=cpu, beyond=cpu + 4096)
            files += [f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", listed]
        assert run("./caller", *files, cwd=tmp_path) == str(threads)


def test_the_best_x86_variant_is_chosen(tmp_path):
    compiler, path = gcc("x86_64"), tmp_path / "out.so"
    write_library(handwritten("x86-64-v2", "x86-64-v4", "x86-64-v3"), path)
    build(tmp_path, compiler, "./out.so")
    assert emulated(tmp_path, "x86_64", "Nehalem") == answer(0)
    assert emulated(tmp_path, "x86_64", "Haswell") == answer(2)
    assert emulated(tmp_path, "x86_64", "Haswell,-xsave") == answer(0)
    assert emulated(tmp_path, "x86_64", "core2duo").endswith("CPU lacks popcnt sse4.1 sse4.2\n")


def test_the_best_aarch64_variant_is_chosen(tmp_path):
    compiler = gcc("aarch64")
    write_library(handwritten("armv8.6-a+fp16", "armv8.2-a+dotprod"), tmp_path / "out.so")
    build(tmp_path, compiler, "./out.so")
    assert emulated(tmp_path, "aarch64", "max") == answer(0)
    assert emulated(tmp_path, "aarch64", "neoverse-n1") == answer(1)
    assert emulated(tmp_path, "aarch64", "cortex-a53").endswith("this CPU lacks dotprod\n")


def test_names_stay_text(tmp_path):
    names = ["a.b", "a_b", '*/ #error "\n\0\\', "??/", "é", "context_create"]
    output = tmp_path / "-3 $(x) 'é'.so"
    write_library(handwritten(names=names), output)
    program = load(output)
    assert list(program) == names
    assert program["a.b"](np.float32([4])) == 8 and program["a_b"]() == 0
    header = output.with_suffix(".h").rename(tmp_path / "out.h")
    calls = re.findall(r"int ircomp_3_x_call_(\w+)", header.read_text())
    assert calls == ["a_b_2", "a_b", "error", "function", "function_2", "context_create"]
    run(tool("gcc"), *STRICT, "-std=c99", "-fsyntax-only", "out.h", cwd=tmp_path)


@pytest.fixture
def existing(tmp_path):
    """An output that has to come through the test untouched, and with no new neighbour."""
    folder = tmp_path / "outputs"
    folder.mkdir()
    files = {"out.so": "old library", "out.h": "/* Generated by ircomp for old times */"}
    for name, text in files.items():
        (folder / name).write_text(text)
    yield folder / "out.so"
    assert {path.name: path.read_text() for path in folder.iterdir()} == files


def test_an_interrupt(existing, monkeypatch):
    def interrupted(weights, put):
        put(0, np.zeros(10, np.uint8))
        raise KeyboardInterrupt

    monkeypatch.setattr(Weights, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_library(handwritten(), existing)


def test_a_write_that_finds_no_room(existing):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    generated = handwritten()
    generated.weights.add(Held(np.ones(2 << 20, np.uint8)), 8)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(Error, match=r"cannot write .*out\.so: File too large"):
            write_library(generated, existing)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_outputs_that_cannot_be(existing):
    too_long = existing.with_name("x" * 300 + ".so")
    for path in (existing.parent, existing / "a.so", existing.with_suffix(".h"), too_long):
        with pytest.raises(Error, match="cannot write"):
            check_output(path)
        with pytest.raises(Error, match="cannot write"):
            write_library(handwritten(), path)
