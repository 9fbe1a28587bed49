"""The linker, judged by readelf, by other linkers and by the loaders of glibc and musl."""

import ctypes
import os
import platform
import re
import subprocess

import llvmlite.binding as llvm
import numpy as np
import pytest
from commands import COMMAND, EXAMPLES
from handwritten import handwritten
from test_library import answer, build, gcc, run, tool

import ircomp
from ircomp.backend.formats.elf.link import write_shared
from ircomp.backend.generated import Weights
from ircomp.backend.library import write_library

HOST = platform.machine()
ARCHES = ["x86_64", "aarch64"]

INTERFACE = """
@first = private constant i8 0, section ".ircomp.weights", align 64
@weights = hidden global ptr @first
@own = internal global i32 1
@counter = external global i64
@environ = external global ptr
@functions = hidden constant [3 x ptr] [ptr @scaled, ptr @labs, ptr @increment]
declare i64 @labs(i64)
declare i64 @increment(i64)
declare i64 @scaled(i64)
declare i64 @widths()
declare i64 @call_back(ptr)

define ptr @m_weights() {
  %start = load ptr, ptr @weights
  ret ptr %start
}
define ptr @m_functions() { ret ptr @functions }
define ptr @m_environment() {
  %strings = load ptr, ptr @environ
  ret ptr %strings
}
define i64 @m_count(i64 %step) {
  call i64 @increment(i64 %step)
  %count = load i64, ptr @counter
  %own = load volatile i32, ptr @own
  %wide = zext i32 %own to i64
  %sum = add i64 %count, %wide
  ret i64 %sum
}
define i64 @m_widths() {
  %sum = tail call i64 @widths()
  ret i64 %sum
}
define i64 @m_call_back(ptr %callback) uwtable {
  %result = call i64 @call_back(ptr %callback)
  %more = add i64 %result, 100
  ret i64 %more
}
define double @m_root(double %x) {
  %product = fmul double %x, 0x3FD5555555555555
  %root = tail call double @cbrt(double %product)
  ret double %root
}
declare double @cbrt(double)
"""
# It has a constant pool and an @own, like the interface, and reads data of every width.
KERNELS = """
@own = internal global i32 20000
@counter = hidden global i64 0
@byte = internal global i8 1
@half = internal global i16 20
@word = internal global i32 300
@long = internal global i64 4000
@pair = internal global <2 x i64> <i64 0, i64 500000>

define hidden i64 @increment(i64 %step) nounwind {
  %old = load i64, ptr @counter
  %new = add i64 %old, %step
  store i64 %new, ptr @counter
  ret i64 %new
}
define hidden i64 @scaled(i64 %n) {
  %x = sitofp i64 %n to double
  %y = fmul double %x, 1234.5678
  %rounded = fptosi double %y to i64
  ret i64 %rounded
}
define hidden i64 @widths() {
  %total = alloca i64
  %pair = load volatile <2 x i64>, ptr @pair
  %second = extractelement <2 x i64> %pair, i32 1
  store i64 %second, ptr %total
  call void @add(ptr %total)
  %sum = load i64, ptr %total
  ret i64 %sum
}
define internal void @add(ptr %total) {
  %byte = load volatile i8, ptr @byte
  %half = load volatile i16, ptr @half
  %word = load volatile i32, ptr @word
  %long = load volatile i64, ptr @long
  %own = load volatile i32, ptr @own
  %a = zext i8 %byte to i32
  %b = zext i16 %half to i32
  %ab = add i32 %a, %b
  %abc = add i32 %ab, %word
  %abcd = add i32 %abc, %own
  %narrow = zext i32 %abcd to i64
  %all = add i64 %narrow, %long
  %old = load i64, ptr %total
  %new = add i64 %old, %all
  store i64 %new, ptr %total
  ret void
}
"""
CALLS_BACK = """
define hidden i64 @call_back(ptr %callback) uwtable {
  %result = call i64 %callback()
  %more = add i64 %result, 10
  ret i64 %more
}
"""
CALLER = r"""
#include <stdio.h>
#include <unwind.h>
typedef long (*function)(long);
extern char **environ;
const unsigned char *m_weights(void);
const function *m_functions(void);
char **m_environment(void);
long m_count(long), m_widths(void), m_call_back(long (*)(void));
double m_root(double);
int main(void);

long increment(long step) { return -step; } /* The library must keep to its own. */

static _Unwind_Reason_Code visit(struct _Unwind_Context *frame, void *found) {
    if (_Unwind_GetRegionStart(frame) == (_Unwind_Ptr)main) *(long *)found = 1;
    return _URC_NO_REASON;
}
static long unwinds_to_main(void) {
    long found = 0;
    _Unwind_Backtrace(visit, &found);
    return found;
}
static void print_permissions(unsigned long address) {
    unsigned long start, end;
    char mode[5];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fscanf(maps, "%lx-%lx %4s%*[^\n]", &start, &end, mode) == 3)
        if (start <= address && address < end) printf(" %.3s", mode);
    fclose(maps);
}
int main(void) {
    const function *f = m_functions();
    printf("%ld %ld %ld", f[0](10), f[1](-7), f[2](30));
    printf(" %ld %ld %g %d", m_count(4), m_widths(), m_root(81), m_environment() == environ);
    printf(" %d %d %d", m_weights()[0], m_weights()[LAST], (int)((unsigned long)m_weights() % 64));
    print_permissions((unsigned long)m_weights());
    print_permissions((unsigned long)f);
#ifdef __GLIBC__
    printf(" %ld", m_call_back(unwinds_to_main));
#endif
    return 0;
}
"""
PRINTED = "12345 7 30 35 524321 3 1 11 22 0 r-- r--"
UNWOUND = " 111"


@pytest.fixture(autouse=True)
def sparse_files(monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", lambda *_: None)


class Ends(Weights):
    """Only its first and last bytes are written, so the file takes no room."""

    def __init__(self, size):
        self.size = size

    def write(self, put):
        put(0, np.uint8([11]))
        put(self.size - 1, np.uint8([22]))


def compiled(text, arch=HOST, reloc="pic"):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(f"{arch}-unknown-linux-gnu")
    machine = target.create_target_machine(reloc=reloc, codemodel="small")
    module = llvm.parse_assembly(f'target triple = "{machine.triple}" {text}')
    module.verify()
    return machine.emit_object(module)


def link(path, arch=HOST, size=4096):
    objects = [compiled(text, arch) for text in (CALLS_BACK, INTERFACE, KERNELS)]
    write_shared(objects, Ends(size), arch, path)


def call(folder, arch, *flags, size=4096):
    build(folder, gcc(arch), "./m.so", f"-DLAST={size - 1}", *flags, source=CALLER)
    emulator = [] if arch == HOST else [tool(f"qemu-{arch}"), "-L", f"/usr/{arch}-linux-gnu"]
    return run(*emulator, "./caller", cwd=folder)


def readelf(path, *flags):
    done = subprocess.run([tool("readelf"), "-W", *flags, path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("size", [4096, 5 << 30])
def test_several_objects(tmp_path, arch, size):
    link(tmp_path / "m.so", arch, size)
    try:
        assert call(tmp_path, arch, size=size) == PRINTED + UNWOUND
    finally:
        (tmp_path / "m.so").unlink()


def test_lld_links_a_caller(tmp_path):
    tool("ld.lld")
    link(tmp_path / "m.so")
    assert call(tmp_path, HOST, "-fuse-ld=lld", "-Wl,--fatal-warnings") == PRINTED + UNWOUND


def test_a_stripped_library_runs(tmp_path):
    link(tmp_path / "m.so")
    run(tool("strip"), "m.so", cwd=tmp_path)
    assert call(tmp_path, HOST) == PRINTED + UNWOUND


def test_musl_loads_it(tmp_path):
    link(tmp_path / "m.so")
    # The unwinder beside musl-gcc is built for glibc.
    source = re.sub(r"static _Unwind_Reason_Code.*?return found;\n}", "", CALLER, flags=re.DOTALL)
    build(tmp_path, tool("musl-gcc"), "./m.so", "-DLAST=4095", source=source)
    assert run("./caller", cwd=tmp_path) == PRINTED
    write_library(handwritten(), tmp_path / "out.so")
    build(tmp_path, tool("musl-gcc"), "./out.so")
    assert run("./caller", cwd=tmp_path) == answer()


@pytest.mark.parametrize(("arch", "page"), [("x86_64", 4 << 10), ("aarch64", 64 << 10)])
def test_what_readelf_sees(tmp_path, arch, page):
    link(path := tmp_path / "m.so", arch)
    assert "TEXTREL" not in readelf(path, "--all", "--debug-dump=frames")

    pattern = r"^ +(\w+) +(0x\w+) (0x\w+) 0x\w+ 0x\w+ (0x\w+) (...) (0x\w+)$"
    rows = re.findall(pattern, readelf(path, "-l"), re.MULTILINE)
    assert [row[4] for row in rows if row[0] == "GNU_STACK"] == ["RW "]
    assert [row[4] for row in rows if row[0] == "LOAD"] == ["R  ", "R E", "RW ", "RW "]
    end = 0
    for kind, *numbers, _, alignment in rows:
        offset, address, size = (int(number, 16) for number in numbers)
        if kind == "LOAD":
            assert int(alignment, 16) == page and (address - offset) % page == 0
            assert address // page * page >= end, "segments share a page"
            end = address + size
        elif kind == "GNU_RELRO":
            assert (address + size) % page == 0

    exported = re.findall(r"GLOBAL +DEFAULT +\d+ (.*)", readelf(path, "--dyn-syms"))
    assert sorted(exported) == sorted(re.findall(r"define \w+ @(m_\w+)", INTERFACE))
    functions = re.findall(r"[1-9]\d* FUNC +LOCAL +\w+ +\d+ (.*)", readelf(path, "--syms"))
    assert {"add", "increment", "call_back", "cbrt@plt"} <= set(functions)


def test_every_one_of_many_exports_is_found(tmp_path):
    names = [f"a_rather_long_name_{number}" for number in range(200)]
    text = "\n".join(f"define i32 @{name}() {{ ret i32 {n} }}" for n, name in enumerate(names))
    write_shared([compiled(text)], Weights(), HOST, tmp_path / "m.so")
    library = ctypes.CDLL(tmp_path / "m.so")
    assert [library[name]() for name in names] == list(range(200))


def test_the_same_objects_give_the_same_file(tmp_path):
    link(tmp_path / "a.so")
    link(tmp_path / "b.so")
    assert (tmp_path / "a.so").read_bytes() == (tmp_path / "b.so").read_bytes()


READS = "define i8 @f() { %x = load volatile i8, ptr @x  ret i8 %x }"


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["@x = global i8 1", "@x = hidden global i8 2"], "x, which two objects define"),
        ([f"@x = external hidden global i8 {READS}"], "x, which no object defines"),
        (["declare void @rt.x() @p = global ptr @rt.x"], "rt.x, which no object defines"),
        (["@x = thread_local global i8 1"], "the section .tdata"),
        (["@x = common global i8 0"], "x, which is defined in no loaded section"),
        ([f"@x = external thread_local global i8 {READS}"], "x in .text: relocation type 19 is"),
        ([f"@x = external dso_local global i8 {READS}"], "x in .text: R_X86_64_PC32 cannot reach"),
        (
            [f'@x = hidden constant i8 0, section ".ircomp.weights" {READS}'],
            "x in .text: R_X86_64_PC32 cannot reach",
        ),
    ],
)
def test_what_cannot_be_linked_is_named(tmp_path, texts, message):
    objects = [compiled(text, "x86_64") for text in texts]
    with pytest.raises(ircomp.Error, match=re.escape(message)):
        write_shared(objects, Ends(3 << 30), "x86_64", tmp_path / "m.so")
    assert not os.listdir(tmp_path)


def test_foreign_objects_are_refused(tmp_path):
    fixed = compiled("@x = global i8 1  @p = constant ptr @x", "x86_64", reloc="static")
    with pytest.raises(ircomp.Error, match=r"x in \.rodata: the loader cannot write"):
        write_shared([fixed], Weights(), "x86_64", tmp_path / "m.so")
    with pytest.raises(ircomp.Error, match="different architectures"):
        write_shared([fixed], Weights(), "aarch64", tmp_path / "m.so")


def test_compiling_needs_no_other_program(tmp_path):
    command = [*COMMAND, "compile", EXAMPLES / "matmul.ir", "-o", tmp_path / "m.so"]
    subprocess.run(command, env=os.environ | {"PATH": ""}, check=True, timeout=120)
    assert list(ircomp.load(tmp_path / "m.so")) == ["main"]


def test_generated_functions_have_symbols_and_unwind_tables(tmp_path):
    ircomp.build(EXAMPLES / "dense.ir", tmp_path / "m.so")
    symbols = run(tool("readelf"), "-sW", "m.so", cwd=tmp_path)
    frames = run(tool("readelf"), "--debug-dump=frames", "m.so", cwd=tmp_path)
    starts = re.findall(
        r"(\w{16}) .* FUNC .* (?:dispatch|step|mmt4d|rt\.parallel)\S*$", symbols, re.M
    )
    assert len(starts) > 3 and all(f"pc={start}" in frames for start in starts)


def test_a_library_that_was_cut_short_is_refused(tmp_path):
    write_library(handwritten(), tmp_path / "m.so")
    whole = (tmp_path / "m.so").read_bytes()
    for size in (100, len(whole) // 2, len(whole) - 1):
        (tmp_path / "short.so").write_bytes(whole[:size])
        with pytest.raises(ircomp.Error, match="damaged"):
            ircomp.load(tmp_path / "short.so")
