"""Outputs other than Linux's shared library: DLLs under Wine, archives, and files for macOS."""

import os
import platform
import re
import shutil

import numpy as np
import pytest
from commands import EXAMPLES, command, output
from handwritten import handwritten
from test_imports import ALLOWED, VECTORS, every_op
from test_library import CALLER, STRICT, answer, build, emulated, gcc, run, tool
from wine import MINGW, call_through_dll, wine

import ircomp
from ircomp.backend import systems
from ircomp.backend.formats.elf.link import imports_of, linked, write_shared
from ircomp.backend.library import llvm_text, write_library
from ircomp.backend.llvm.machine_code import object_code
from ircomp.backend.systems import windows_weights
from ircomp.backend.systems.linux import Linux
from ircomp.backend.systems.macos import MacOS
from ircomp.ir.data import Held
from ircomp.pipeline import generate
from ircomp.targets import Options, parse_target

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="Wine runs x86-64 code")
DENSE, EXAMPLE = EXAMPLES / "dense.ir", (EXAMPLES / "caller.c").read_text()
TWO_MODELS = CALLER.replace(
    "int main(void) {",
    """#include "other.h"
    int main(void) {
        float one = 1, five = 0;
        ircomp_tensor from = {&one, {1}}, to = {&five, {0}};
        other_context *other = other_context_create(0);
        if (other_call_scale(other, &from, &to) || five != 5) return 9;
        other_context_destroy(other);""",
)


def on_windows(folder, *inputs, source=CALLER):
    """What a caller prints."""
    tool("wine")
    (folder / "caller.c").write_text(source)
    run(tool(MINGW), *STRICT, "caller.c", *inputs, "-o", "caller.exe", cwd=folder)
    return wine("./caller.exe", cwd=folder).decode().replace("\r\n", "\n")


def objdump(path, *flags):
    return run(tool("llvm-objdump"), *flags, path.name, cwd=path.parent)


def every_function(target):
    module = ircomp.parse("\n".join([*map(every_op, ["f16", "f32", "f64"]), VECTORS]))
    return module, generate(module, Options(parse_target(target)))[0]


@on_x86
def test_the_example_prints_the_same_on_linux_and_on_windows(tmp_path):
    output("compile", DENSE, "-o", tmp_path / "model.so")
    build(tmp_path, tool("gcc"), "./model.so", source=EXAMPLE)
    rows = ircomp.interpret(DENSE)["main"](np.arange(1, 9, dtype=np.float32).reshape(2, 4))
    printed = "".join(" ".join(f"{x:g}" for x in row) + "\n" for row in rows)
    assert run("./caller", cwd=tmp_path) == printed
    output("compile", DENSE, "-o", tmp_path / "model.dll")
    # An import library, as any toolchain makes it.
    run(tool("x86_64-w64-mingw32-dlltool"), "-d", "model.def", "-l", "model.lib", cwd=tmp_path)
    assert on_windows(tmp_path, "model.lib", source=EXAMPLE) == printed
    with pytest.raises(ircomp.Error, match="code for windows cannot run on linux"):
        ircomp.load(tmp_path / "model.dll")


@on_x86
def test_a_dll_has_threads_errors_and_several_targets(tmp_path):
    write_library(handwritten("x86-64", "x86-64-v2"), tmp_path / "out.dll")
    assert sorted(os.listdir(tmp_path)) == ["out.def", "out.dll", "out.h"]
    assert on_windows(tmp_path, "out.dll") == answer(1)


@on_x86
def test_windows_has_every_function_that_code_calls():
    tool("wine"), tool(MINGW)
    module, generated = every_function("x86-64")
    calls = [(f"f{n}", [np.array(x, f"float{n}") for x in (0.625, 3)]) for n in (32, 64)]
    reference = ircomp.interpret(module)
    for (name, arguments), results in zip(calls, call_through_dll(generated, calls), strict=True):
        np.testing.assert_allclose(results, reference[name](*arguments), rtol=1e-6)


@on_x86
def test_a_dll_can_be_unwound(tmp_path):
    """From the watching function, through the pool and the generated code, back to the caller."""
    spin = """func.func @main(%n: index) -> index {
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %r = scf.for %i = %zero to %n step %one iter_args(%x = %one) -> index {
        %square = arith.muli %x, %x : index
        %y = arith.addi %square, %i : index
        scf.yield %y : index
      }
      return %r : index }"""
    ircomp.build(ircomp.parse(spin), tmp_path / "out.dll")
    source = r"""
    #include <stdio.h>
    #include <windows.h>
    #include "out.h"
    int main(void);
    static int look(void *found) {
        void *frames[32];
        for (int n = RtlCaptureStackBackTrace(0, 32, frames, 0); n--;) {
            DWORD64 base;
            PRUNTIME_FUNCTION function = RtlLookupFunctionEntry((DWORD64)frames[n], &base, 0);
            *(int *)found |= function && base + function->BeginAddress == (DWORD64)main;
        }
        return 1;
    }
    int main(void) {
        int found = 0;
        int64_t n = INT64_MAX, r;
        ircomp_tensor in = {&n, {0}}, out = {&r, {0}};
        out_context *context = out_context_create(1);
        out_context_watch(context, look, &found);
        int status = out_call_main(context, &in, &out);
        return !printf("%d %d", status, found);
    }"""
    assert on_windows(tmp_path, "out.dll", source=source) == "2 1"


@on_x86
def test_large_weights_lie_beside_the_dll(tmp_path, monkeypatch):
    monkeypatch.setattr(windows_weights, "MOST_INSIDE", 0)
    folder = tmp_path / "a b ж"
    folder.mkdir()
    write_library(handwritten(scale=5), folder / "out.dll")
    stale = (folder / "out.dll.weights").read_bytes()
    write_library(handwritten(), folder / "out.dll")
    assert on_windows(folder, "out.dll") == answer()
    for wrong in (stale, stale[:-1]):
        (folder / "out.dll.weights").write_bytes(wrong)
        assert b"needs the file that was written with it" in wine("./caller.exe", cwd=folder)


def test_two_archives_in_one_static_program(tmp_path):
    write_library(handwritten(), tmp_path / "out.a")
    write_library(handwritten(scale=5), tmp_path / "other.a")
    build(tmp_path, tool("musl-gcc"), "out.a", "other.a", "-static", source=TWO_MODELS)
    assert run("./caller", cwd=tmp_path) == answer()
    assert "no dynamic section" in run(tool("readelf"), "-d", "caller", cwd=tmp_path)


@on_x86
def test_an_archive_and_an_object_in_one_program_for_windows(tmp_path):
    write_library(handwritten(), tmp_path / "out.a", os_name="windows")
    write_library(handwritten(scale=5), tmp_path / "other.o", os_name="windows")
    inputs = "out.a", "other.o", "-lsynchronization"
    assert on_windows(tmp_path, *inputs, source=TWO_MODELS) == answer()


def _bytes_of_section(path, name):
    rows = objdump(path, "-s", f"--section={name}").splitlines()
    found = [re.match(r" [0-9a-f]{4,} ([0-9a-f ]{35})", row) for row in rows]
    return bytes.fromhex("".join(row[1] for row in found if row))


def test_a_dylib_as_llvm_objdump_sees_it(tmp_path):
    tool("lld")
    generated, marked = handwritten("armv8.4-a"), np.arange(251, dtype=np.uint8)
    offset = generated.weights.add(Held(marked), 8)
    write_library(generated, path := tmp_path / "out.dylib")
    assert sorted(os.listdir(tmp_path)) == ["out.dylib", "out.h"]
    headers = objdump(path, "--macho", "--private-headers")
    assert re.search(r"ARM64 .* DYLIB", headers) and "LC_CODE_SIGNATURE" in headers
    assert "/usr/lib/libSystem.B.dylib" in headers
    exported = set(re.findall(r"0x\w+ +_(\S+)", objdump(path, "--macho", "--exports-trie")))
    assert {"out_context_create", "out_call_scale"} <= exported
    assert all(name.startswith("out_") for name in exported)
    assert _bytes_of_section(path, "__weights")[offset:][: marked.size] == marked.tobytes()
    # The pointer through which code reaches the weights.
    symbols = {x[-1]: x[0] for x in map(str.split, objdump(path, "-t").splitlines()) if x}
    sections = {x[1]: x[3] for x in map(str.split, objdump(path, "-h").splitlines()) if len(x) > 3}
    at = int(symbols["_ircomp.weights"], 16) - int(sections["__data"], 16)
    pointer = _bytes_of_section(path, "__data")[at : at + 8]
    assert int.from_bytes(pointer, "little") == int(sections["__weights"], 16)
    with pytest.raises(ircomp.Error, match="cannot run on"):
        ircomp.load(path)


def test_an_archive_for_macos_links(tmp_path):
    ircomp.build(DENSE, tmp_path / "model.a", os="macos")
    system = "-arch arm64 -platform_version macos 11.0 11.0 -undefined dynamic_lookup -dylib"
    linker = tool("lld"), "-flavor", "darwin", *system.split()
    run(*linker, "-u", "_model_call_main", "model.a", "-o", "all.dylib", cwd=tmp_path)
    assert "_model_call_main" in objdump(tmp_path / "all.dylib", "--macho", "--exports-trie")
    assert np.float32(-1).tobytes() in _bytes_of_section(tmp_path / "all.dylib", "__weights")


def test_code_in_a_process_on_macos_keeps_to_its_functions():
    _, generated = every_function("armv8.4-a+fp16")
    triple = MacOS("aarch64").in_process().triple
    code = object_code(llvm_text(generated), triple)
    assert linked([code], "aarch64", 1)[".text"].size
    called = set(imports_of([code]))
    assert "erfc" in called and called - ALLOWED <= {
        "__exp10",
        "__exp10f",
        "__sincos_stret",
        "bzero",
    }
    assert not called & {"exp10", "exp10f", "sincos", "sincosf"}


class _AppleOnLinux(type(MacOS("aarch64").in_process())):
    """What macOS runs in a process, with Linux's numbers and in Linux's kind of file."""

    map_anonymous = Linux.map_anonymous
    clock_id, coarse_clock_id = Linux.clock_id, Linux.coarse_clock_id

    def write_library(self, objects, weights, path):
        write_shared(objects, weights, self.arch, path)


@pytest.mark.parametrize("i8mm", [0, 1])
def test_the_primitives_of_macos(tmp_path, monkeypatch, i8mm):
    for user in ("library", "batches"):
        monkeypatch.setattr(
            f"ircomp.backend.{user}.system_for", lambda *_: _AppleOnLinux("aarch64")
        )
    write_library(handwritten("armv8.4-a", "armv8.6-a"), tmp_path / "out.so")
    # Workers go to sleep between the calls, and have to be woken to end.
    source = CALLER.replace("out_context_create(3)", "out_context_create(0)").replace(
        "if (out_call_scale(", "if (usleep(1000) || out_call_scale("
    )
    source = f"""#define _DEFAULT_SOURCE
    #include <string.h>
    #include <unistd.h>
    int sysctlbyname(const char *name, int *number) {{
        *number = strstr(name, "physicalcpu") ? 3 : {i8mm};
        return 0;
    }}{source.replace("    out_context_destroy(context);", "usleep(20000); out_context_destroy(context);")}"""
    build(tmp_path, gcc("aarch64"), "./out.so", source=source)
    assert emulated(tmp_path, "aarch64", "max") == answer(i8mm)


def test_a_dlls_name_stays_text_in_its_definition_file(tmp_path):
    output = tmp_path / os.fsdecode(b'a"\nEXPORTS \xff.dll')
    write_library(handwritten("x86-64"), output)
    lines = output.with_suffix(".def").read_text().splitlines()
    assert lines[1:3] == ['LIBRARY "a__EXPORTS _.dll"', "EXPORTS"]


def test_an_archives_suffix_may_be_in_capitals(tmp_path):
    write_library(handwritten(), tmp_path / "OUT.A")
    assert (tmp_path / "OUT.A").read_bytes().startswith(b"!<arch>\n")


def test_the_suffix_names_the_system(tmp_path, monkeypatch):
    def refusal(name, *flags):
        outcome = command("compile", DENSE, "-o", tmp_path / name, *flags)
        assert outcome.status == 1
        return outcome.err

    assert "that suffix is for windows" in refusal("m.dll", "--os", "linux")
    assert "no aarch64 code for Windows" in refusal("m.dll", "--target", "armv8-a")
    assert "no x86_64 code for macOS" in refusal("m.a", "--os", "macos", "--target", "x86-64")
    (tmp_path / "m.def").write_text("mine")
    assert "a file that ircomp did not write" in refusal("m.dll")
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert "apt install lld" in refusal("m.dylib")
    assert os.listdir(tmp_path) == ["m.def"]
    with pytest.raises(ircomp.Error, match="unknown system 'plan9'"):
        ircomp.build(DENSE, tmp_path / "m.o", os="plan9")
    assert systems.system_for("x86_64", tmp_path / "M.DLL").name == "windows"
