"""The thread pool, memory and the life of programs, seen from Python."""

import ctypes
import gc
import mmap
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from handwritten import FAILURE, handwritten
from waiting import soon

import ircomp
from ircomp import Error, host
from ircomp.backend.library import assembly, jit, llvm_text, write_library
from ircomp.runtime.library import load
from ircomp.targets import host_target

X = np.arange(1000, dtype=np.float32)
FOREIGN = "armv8-a" if host.ARCH == "x86_64" else "x86-64"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("runtime") / "out.so"
    write_library(handwritten(), path)
    return path


@pytest.fixture(params=["loaded", "in process"])
def make(request, library):
    if request.param == "loaded":
        return lambda threads: load(library, threads)
    return lambda threads: jit(handwritten(), threads)


def threads_alive():
    """Includes threads just joined, such as the compiler's, so counts of them need ``soon``."""
    return set(os.listdir("/proc/self/task"))


def memory_bytes():
    """Mapped, and resident."""
    return np.array(Path("/proc/self/statm").read_text().split()[:2], int) * mmap.PAGESIZE


def in_child(action):
    """The exit code of a forked process, which is 0 if ``action`` returns something true."""
    if not hasattr(os, "fork"):
        pytest.skip("this system cannot fork")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(0 if action() else 1)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_every_task_runs_once(library, threads):
    scale = load(library, threads)["scale"]
    for count in [*range(20), 1000] * 20:
        assert np.array_equal(scale(X[:count]), 2 * X[:count])
    time.sleep(0.01)  # The workers fall asleep.
    assert np.array_equal(scale(X), 2 * X)


def test_thread_counts(library):
    def on_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        return load(library)["threads"]() == 1

    assert in_child(on_one_core) == 0
    assert load(library, 5)["threads"]() == 5
    for wrong in (-1, 2**40, 1.5, "2"):
        with pytest.raises(Error, match="threads must be"):
            load(library, wrong)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_failed_task_raises_the_original_error(make, threads):
    scale = make(threads)["scale"]
    with pytest.raises(Error) as caught:
        scale(np.where(X == 700, np.nan, X))
    assert (str(caught.value), caught.value.location) == (str(FAILURE), FAILURE.location)
    assert np.array_equal(scale(X), 2 * X)


def test_buffers_are_aligned_and_kept(library):
    reserve = load(library)["reserve"]
    small = reserve(100)
    assert small % 64 == 0 and reserve(50) == small
    large = reserve(5 << 20)
    huge_page = 2 << 20 if host.SYSTEM == "linux" else mmap.PAGESIZE
    assert large % huge_page == 0 and reserve(100) == large
    ctypes.memset(int(large), 1, 5 << 20)


@pytest.mark.parametrize("function", ["reserve", "sevens", "unset"])
@pytest.mark.parametrize("size", [-1, 2**48 - 1, 2**63 - 1])
def test_absurd_sizes_fail_cleanly(library, function, size):
    program = load(library)
    with pytest.raises(Error, match="out of memory"):
        program[function](size)
    program[function](8)


def test_guarded_buffers_end_at_a_forbidden_page():
    reserve = jit(handwritten(guard_pages=True), 1)["reserve"]
    for size in (5000, 3, 4096, (3 << 20) + 1):
        start = int(reserve(size))
        assert ctypes.string_at(start, size) == b"\xff" * size
        assert in_child(lambda end=start + size: ctypes.string_at(end, 1)) == -signal.SIGSEGV


def test_results_whose_shape_the_signature_does_not_give(make):
    program = make(1)
    assert [program["unset"](n).shape for n in (3, 0, 5)] == [(3,), (0,), (5,)]
    assert [program["sevens"](n).tolist() for n in (3, 0)] == [[7, 7, 7], []]
    with pytest.raises(Error, match="not a"):
        program["sevens"](13)


def test_large_results_are_aligned(library):
    scale = load(library, 1)["scale"]
    results = [scale(np.ones(5000 + n, np.float32)) for n in range(8)]
    assert all(y.ctypes.data % 64 == 0 and y.flags.writeable and (y == 2).all() for y in results)


def test_counters_are_taken(make):
    program = make(2)
    program["scale"](X), program["scale"](X[:5])
    assert (program.counters(), program.counters()) == ([1005], [0])


def test_concurrent_callers(make):
    scale = make(2)["scale"]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: scale(X + n), range(200)))
    assert all(np.array_equal(y, 2 * (X + n)) for n, y in enumerate(results))


def test_a_forked_child_has_workers_of_its_own(make):
    used, idle = [make(3), make(3)], make(3)
    for number in range(2):
        used[number]["scale"](X)

    def action():
        before = threads_alive()
        right = all(np.array_equal(p["scale"](X), 2 * X) for p in (used[0], idle))
        started = threads_alive() - before
        used.clear()  # The second one's threads do not exist here.
        return right and len(started) == 2

    assert in_child(action) == 0
    assert np.array_equal(used[0]["scale"](X), 2 * X)


def test_programs_share_their_workers(library, tmp_path):
    write_library(handwritten(scale=3), tmp_path / "other.so")

    def action():
        programs = {2: load(library, 3), 3: load(tmp_path / "other.so", 4)}
        programs[5] = jit(handwritten(scale=5), 2)
        while programs:  # The workers of one that is dropped are replaced.
            for factor, program in programs.items():
                assert np.array_equal(program["scale"](X), factor * X)
            wanted = max(program["threads"]() for program in programs.values())
            assert soon(lambda wanted=wanted: len(threads_alive()) <= wanted)
            assert len(threads_alive()) == wanted
            del program, programs[min(programs)]
        return True

    assert in_child(action) == 0


def test_programs_come_and_go_while_others_hold_the_pool(library):
    def caller(threads):
        for n in range(30):
            scale = load(library, threads)["scale"]
            assert all(np.array_equal(scale(X + n), 2 * (X + n)) for _ in range(5))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(caller, (2, 3, 4, 7)))


def test_a_child_takes_the_pool_from_a_caller_that_it_does_not_have(library):
    scale, other, stop = load(library, 2)["scale"], load(library, 3)["scale"], threading.Event()

    def keep_calling():
        while not stop.is_set():
            scale(np.zeros(200_000, np.float32))

    def action():
        return np.array_equal(other(X), 2 * X) and len(threads_alive()) == 3

    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_calling)
        try:
            codes = [in_child(action) for _ in range(5)]
        finally:
            stop.set()
    assert codes == [0] * 5


def test_dropping_a_program_frees_threads_memory_and_code(make, library):
    assert in_child(lambda: drop_a_program(make, library)) == 0  # Where no other has workers.


def drop_a_program(make, library):
    gc.collect()
    before = threads_alive()
    program = make(4)
    assert soon(lambda: threads_alive() <= before)
    scale = program["scale"]
    program["reserve"](1 << 30)
    del program
    assert np.array_equal(scale(X), 2 * X)
    workers, mapped = threads_alive() - before, memory_bytes()[0]
    assert len(workers) == 3
    del scale
    assert memory_bytes()[0] < mapped - (900 << 20)
    assert str(library) not in Path("/proc/self/maps").read_text()
    return soon(lambda: not workers & threads_alive())


def test_calls_leak_nothing(library):
    program = load(library, 2)
    scale, sevens, x = program["scale"], program["sevens"], X[:2]

    def calls(count):
        for n in range(count):
            scale(x)
            if n % 100 == 0:
                sevens(4096)

    calls(1000)
    before = memory_bytes()[1]
    calls(100_000)
    assert memory_bytes()[1] - before < 1 << 20


def test_recompiling_to_a_loaded_path(tmp_path):
    path = tmp_path / "out.so"
    write_library(handwritten(scale=2), path)
    old = load(path)
    load(path)  # Its descriptor's number comes free, but the code stays loaded.
    write_library(handwritten(scale=3), path)
    new = load(path.rename(tmp_path / "renamed"))
    assert np.array_equal(new["scale"](X), 3 * X)
    assert np.array_equal(old["scale"](X), 2 * X)
    assert np.array_equal(pickle.loads(pickle.dumps(old))["scale"](X), 2 * X)


def test_pickles_work_in_another_process(make):
    program = make(3)
    script = (
        "import pickle, sys; program, scale, x = pickle.load(sys.stdin.buffer);"
        "again = pickle.loads(pickle.dumps(scale));"
        "print(program['threads'](), again(x).tolist())"
    )
    sent = pickle.dumps((program, program["scale"], X[:3]))
    done = subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True)
    assert (done.returncode, done.stdout.strip()) == (0, b"3 [0.0, 2.0, 4.0]"), done.stderr


@pytest.mark.parametrize("end", ["pass", "atexit.register(held.clear)"])
def test_code_outlives_the_interpreter(make, end):
    """Workers may be running it until the process ends. Here Python's very last step does."""
    script = f"""if True:
        import atexit, ctypes, pickle, sys
        held = []
        {end}
        held += pickle.load(sys.stdin.buffer)
        held[0]["scale"](held[1])
        ctypes.pythonapi.Py_AtExit(held[0]._contexts.image.bind("interface_version", None))"""
    sent = pickle.dumps((make(3), X))
    done = subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_callers_rounding_mode_is_ignored_and_kept():
    libm = host.c_library() if host.SYSTEM == "windows" else ctypes.CDLL("libm.so.6")
    upward = 0x200 if host.SYSTEM == "windows" else 0x800 if host.ARCH == "x86_64" else 0x400000
    scale, x = jit(handwritten(scale=0.1), 3)["scale"], X / np.float32(7)
    expected = x * np.float32(0.1)
    seen = []

    def caller():
        libm.fesetround(upward)
        seen.extend([scale(x), x * np.float32(0.1)])

    thread = threading.Thread(target=caller)
    thread.start(), thread.join()
    assert np.array_equal(seen[0], expected) and not np.array_equal(seen[1], expected)


def test_files_that_are_not_usable_libraries(library, tmp_path):
    whole = library.read_bytes()
    contents = {
        "damaged": [b"", b"text", whole[:100], whole[:-1], Path(sys.executable).read_bytes()],
        "version 9": [whole.replace(b'"interface_version": 1', b'"interface_version": 9')],
    }
    for message, files in contents.items():
        for content in files:
            (tmp_path / "bad.so").write_bytes(content)
            with pytest.raises(Error, match=f"cannot load .*bad.so: .*{message}"):
                load(tmp_path / "bad.so")
    write_library(handwritten(), tmp_path / "out.o")
    for name, message in [
        ("none", "No such file"),
        ("", "not a library|Permission denied"),
        ("out.o", "not a shared" if host.SYSTEM == "linux" else "not a library"),
    ]:
        with pytest.raises(Error, match=message):
            load(tmp_path / name)


def test_targets_that_cannot_run_here_are_refused():
    with pytest.raises(Error, match="cannot run on this"):
        jit(handwritten(FOREIGN), 1)
    module = ircomp.parse("func.func @main() { return }")
    with pytest.raises(Error, match="must share an architecture"):
        ircomp.compile(module, target=["host", FOREIGN])
    with pytest.raises(Error, match="CPU code only"):
        ircomp.compile(module, target="sm_80")


def test_features_are_detected_as_llvm_detects_them():
    x86 = "x86-64-v4+avxvnni+avx512vnni+avx512bf16"
    generated = handwritten(x86 if host.ARCH == "x86_64" else "armv8.6-a+fp16")
    missing = generated.variants[0].target.features - host_target().features
    if not missing:
        assert jit(generated, 1)["variant"]() == 0
        return
    with pytest.raises(Error, match="this CPU lacks") as caught:
        jit(generated, 1)
    assert set(caught.value.message.partition("lacks")[2].split()) == missing


def test_faulty_code_is_an_exception_and_not_an_abort():
    generated = handwritten()
    generated.variants[0].definitions.append("define i32 @f() { %a = add i32 %a, 1  ret i32 %a }")
    with pytest.raises(RuntimeError, match="own value"):
        jit(generated, 1)
    generated.variants[0].definitions[-1] = (
        "define i128 @f(i128 %a, i128 %b) { %c = sdiv i128 %a, %b  ret i128 %c }"
    )
    with pytest.raises(Error, match="__divti3"):
        jit(generated, 1)


def test_wide_vectors_are_not_split():
    generated = handwritten("x86-64-v4")
    generated.variants[0].definitions.append(
        "define void @f(ptr %p) #0 { %a = load <16 x float>, ptr %p"
        "  %b = fmul <16 x float> %a, %a  store <16 x float> %b, ptr %p  ret void }"
    )
    assert "%zmm" in assembly(generated)
    assert "<16 x float>" in llvm_text(generated, optimized=True)
