"""Ending a call from C, and a context that a fork has caught in one."""

from commands import output
from test_library import build, run, tool

ENDLESS = """
func.func @main(%rounds: index) -> f32 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %one = arith.constant 1.0 : f32
  %sum = scf.for %i = %c0 to %rounds step %c1 iter_args(%x = %one) -> f32 {
    %y = arith.addf %x, %one : f32
    scf.yield %y : f32
  }
  return %sum : f32
}
"""
CALLER = r"""
#define _XOPEN_SOURCE 700
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>
#include "model.h"

static model_context *context;

static void call(int64_t rounds) {
    float sum = 0;
    ircomp_tensor in = {&rounds, {0}}, out = {&sum, {0}};
    int status = model_call_main(context, &in, &out);
    if (status) printf("%d %s\n", status, model_context_error(context));
    else printf("%g\n", sum);
    fflush(stdout);
}

static void cancel(int number) { (void)number; model_context_cancel(context); }

static int fork_and_count_down(void *left) {
    if (!fork()) call(1), _exit(0);
    wait(NULL);
    return --*(int *)left == 0;
}

int main(void) {
    struct sigaction action = {.sa_handler = cancel};
    struct itimerval often = {{0, 10000}, {0, 10000}}, never = {{0, 0}, {0, 0}};
    int left = 2;
    context = model_context_create(1);
    sigaction(SIGALRM, &action, NULL);
    setitimer(ITIMER_REAL, &often, NULL);
    call(INT64_MAX);
    setitimer(ITIMER_REAL, &never, NULL);
    model_context_cancel(context);
    call(9999);
    model_context_watch(context, fork_and_count_down, &left);
    call(INT64_MAX);
    return left;
}
"""


def test_a_signal_handler_and_a_watching_function_cancel(tmp_path):
    output("compile", "-", "-o", tmp_path / "model.so", stdin=ENDLESS)
    build(tmp_path, tool("gcc"), "./model.so", source=CALLER)
    cancelled = "2 the call was cancelled"
    busy = "3 the context is in another call, or was in one when this process was forked"
    assert run("./caller", cwd=tmp_path).splitlines() == [cancelled, "10000", busy, busy, cancelled]
