"""Calls that are cancelled, interrupted by a signal, or under way at a fork."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from test_runtime import in_child

import ircomp

FOREVER = 2**60
SOURCE = """
util.global private mutable @total = dense<0.0> : tensor<65536xf32>
func.func @add(%rounds: index) -> f32 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant dense<1.0> : tensor<65536xf32>
  %old = util.global.load @total : tensor<65536xf32>
  %new = scf.for %i = %c0 to %rounds step %c1 iter_args(%x = %old) -> tensor<65536xf32> {
    %y = arith.addf %x, %one : tensor<65536xf32>
    scf.yield %y : tensor<65536xf32>
  }
  util.global.store %new, @total : tensor<65536xf32>
  %first = tensor.extract %new[%c0] : tensor<65536xf32>
  return %first : f32
}
"""
#: These have no dispatch, so their loops must poll by themselves.
SCALAR_LOOPS = """
func.func @for(%rounds: index) -> f32 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  %one = arith.constant 1.0 : f32
  %sum = scf.for %i = %c0 to %rounds step %c1 iter_args(%x = %zero) -> f32 {
    %y = arith.addf %x, %one : f32
    scf.yield %y : f32
  }
  return %sum : f32
}
func.func @while(%rounds: index) -> index {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %count = scf.while (%i = %c0) : (index) -> index {
    %more = arith.cmpi ne, %i, %rounds : index
    scf.condition(%more) %i : index
  } do {
  ^bb0(%i: index):
    %next = arith.addi %i, %c1 : index
    scf.yield %next : index
  }
  return %count : index
}
"""


class Alarm(Exception):
    pass


def ring(*_):
    raise Alarm


@contextmanager
def alarms(handler):
    """A signal after each 50 ms that the process computes."""
    if not hasattr(signal, "setitimer"):
        pytest.skip("this system has no such signals")
    old = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05, 0.05)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, old)


@contextmanager
def endless_call(program, name):
    """Another thread is in the call during the block, and is cancelled after it."""
    with ThreadPoolExecutor(1) as pool:
        start, call = time.process_time(), pool.submit(program[name], FOREVER)
        try:
            while time.process_time() - start < 0.05 and not call.done():
                time.sleep(0.005)
            yield
        finally:
            while not call.done():
                program.cancel()
                time.sleep(0.005)
    with pytest.raises(ircomp.Error, match="the call was cancelled"):
        call.result()


@pytest.fixture(scope="module")
def loops():
    return ircomp.compile(ircomp.parse(SCALAR_LOOPS), threads=1)


@pytest.fixture(scope="module", params=[1, 2], ids="{} threads".format)
def compiled(request):
    return ircomp.compile(ircomp.parse(SOURCE), threads=request.param)


@pytest.fixture
def stateful(compiled):
    return compiled.context()


@pytest.mark.parametrize("name", ["for", "while"])
def test_a_handlers_exception_ends_a_loop(loops, name):
    with pytest.raises(Alarm), alarms(ring):
        loops[name](FOREVER)
    assert loops[name](5000) == 5000


def test_ctrl_c_ends_a_loop(loops):
    old = signal.signal(signal.SIGINT, ring)
    try:
        with pytest.raises(Alarm):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            loops["for"](FOREVER)
    finally:
        signal.signal(signal.SIGINT, old)


def test_handlers_run_during_a_call_and_end_it_only_by_raising(stateful):
    seen = []

    def handler(*_):
        seen.append(1)
        if len(seen) == 2:
            with pytest.raises(ircomp.Error, match="in another call"):
                stateful["add"](1)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise Alarm

    with pytest.raises(Alarm), alarms(handler):
        stateful["add"](FOREVER)
    assert stateful["add"](3) == 3


def test_a_cancelled_call_leaves_no_half_changed_state(stateful):
    stateful.cancel()  # There is no call, so this does nothing.
    assert stateful["add"](2) == 2
    with endless_call(stateful, "add"):
        pass
    with pytest.raises(ircomp.Error, match="reset the context"):
        stateful["add"](1)
    stateful.reset()
    assert stateful["add"](2) == 2


def test_a_fork_during_a_call_with_state(stateful):
    idle = stateful.context()
    idle["add"](5)

    def child():
        with pytest.raises(ircomp.Error, match="forked while a call"):
            stateful["add"](1)
        stateful.reset()
        return stateful["add"](2) == 2 and idle["add"](1) == 6

    with endless_call(stateful, "add"):
        assert in_child(child) == 0


def test_a_fork_during_a_call_without_state(loops):
    with endless_call(loops, "for"):
        assert in_child(lambda: loops["for"](3) == 3) == 0


def test_a_fork_during_an_interpreted_call_with_state():
    program, inside, leave = (
        ircomp.interpret(ircomp.parse(SOURCE)),
        *[threading.Event() for _ in "ab"],
    )

    def stop_in_the_machine(frame, event, argument):
        if frame.f_code.co_name == "initialize":
            inside.set()
            leave.wait()

    def call():
        sys.setprofile(stop_in_the_machine)
        return program["add"](np.int64(7))

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(call)
        try:
            assert inside.wait(60) and in_child(lambda: program["add"](2) == 2) == 0
        finally:
            leave.set()
    assert result.result() == 7
