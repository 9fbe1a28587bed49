"""``copy``, ``truncate`` and ``select``, against NumPy's attention over the whole text."""

import gzip
import pickle
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_llama import random_model, save_checkpoint
from test_caches import Text, decoder, in_place

import ircomp
from ircomp.targets import host_target, parse_target

PAIR = {"past": "present"}


def model(past, body, x="batch, count"):
    return onnx.parser.parse_model(f"""
      <ir_version: 8, opset_import: ["" : 17]>
      f (float[{x}] x, float[{past}] past) => (float[?, ?] y, float[?, ?] present) {{
          {body}
          y = Identity(present)
      }}""")


HISTORY = model("batch, before", "present = Concat<axis = 1>(past, x)")
TOTAL = model("batch, 3", "present = Add(past, x)", "batch, 3")
BOTH_WAYS = pytest.mark.parametrize("make", [ircomp.compile, ircomp.interpret])


def rows_of(text, rows):
    chosen = Text.__new__(Text)
    chosen.parts, chosen.y, chosen.mask = [x[rows] for x in text.parts], text.y[rows], text.mask
    return chosen


def check_branches(program, form):
    text = Text(form, 3, 140)
    text.check_steps(program, [60, 10])
    branch = program.copy()
    text.check(program, 70, 65)
    text.check(branch, 70, 1)
    for length in (129, 128, 64, 63, 5, 0):
        program.truncate(length)
        text.check(program, length, 2)
    for length, rows in enumerate([[2, 0, 1], [0, 0, 2], [1, 2, 0, 0, 1], [3]], 71):
        branch.select(rows)
        text = rows_of(text, rows)
        text.check(branch, length, 1)


@pytest.mark.parametrize("form", ["Concat", "GroupQueryAttention"])
def test_packed_caches_branch(form):
    check_branches(in_place(decoder(form), guard_pages=form == "Concat"), form)


def test_interpreted_caches_branch():
    check_branches(ircomp.interpret(decoder("GroupQueryAttention")), "GroupQueryAttention")


def test_caches_branch_on_the_oldest_target():
    target = parse_target("x86-64-v2" if host_target().arch == "x86_64" else "armv8-a")
    check_branches(in_place(decoder("Attention"), target), "Attention")


@pytest.mark.parametrize("precision", ["f32", "int8"])
def test_what_is_cut_off_leaves_no_trace(precision):
    """The same calls without the detour give the same bits."""
    program, text = ircomp.compile(decoder("Attention"), precision=precision), Text("Attention", 2)
    straight = program.context()
    program["main"](*(x[:, :7] for x in text.parts))
    program["main"](*(np.full_like(x[:, :80], np.nan) for x in text.parts))
    program.truncate(7)
    program.select([1, 0])
    straight["main"](*(x[::-1, :7] for x in text.parts))
    step = [x[::-1, 7:8] for x in text.parts]
    y = program.copy()["main"](*step)
    np.testing.assert_array_equal(y, straight["main"](*step))
    np.testing.assert_allclose(y, text.y[::-1, 7:8], atol=0.05)


@pytest.mark.parametrize(("precision", "window"), [("f32", None), ("int8", 8)])
def test_a_checkpoints_positions_follow_its_cache(tmp_path, precision, window):
    config, weights = random_model(layers=1, width=64, heads=4, shared=2, vocabulary=64)
    config |= {"model_type": "mistral", "sliding_window": window}
    program = ircomp.compile(save_checkpoint(tmp_path, config, weights), precision=precision)
    tokens, rows = np.random.default_rng(0).integers(64, size=(2, 150)), [1, 1, 0]
    straight = program.context()
    straight["main"](tokens[rows, :70])
    program["main"](tokens)
    program.truncate(70)
    program.select(rows)
    step = tokens[rows, -1:]
    np.testing.assert_allclose(program["main"](step), straight["main"](step), atol=1e-4)


@BOTH_WAYS
def test_a_batch_that_lies_in_tiles_follows_random_changes(make):
    program, rng = make(HISTORY, state=PAIR), np.random.default_rng(0)
    expected = np.zeros((3, 0), np.float32)
    for _ in range(20):
        x = rng.standard_normal((len(expected), rng.integers(1, 9)), np.float32)
        expected = np.concatenate([expected, x], 1)
        np.testing.assert_array_equal(program["main"](x), expected)
        rows = rng.integers(len(expected), size=rng.integers(1, 70))
        length = rng.integers(1, expected.shape[1] + 1)
        program = program.copy()
        program.select(rows)
        program.truncate(length)
        expected = expected[rows, :length]


@BOTH_WAYS
def test_a_refused_change_leaves_the_state_as_it_was(make):
    program, x = make(HISTORY, state=PAIR), np.float32([[1, 2], [3, 4]])
    program.truncate(0)
    with pytest.raises(ircomp.Error, match="after the state's last: 0 is more than -1"):
        program.select([0])
    program["main"](x)
    for change, given, message in [
        (program.truncate, 3, "the state's length: 3 is more than 2"),
        (program.truncate, -1, "negative length"),
        (program.truncate, 1.0, "as an integer"),
        (program.truncate, 2**70, "as an integer"),
        (program.select, [1, 2], "after the state's last: 2 is more than 1"),
        (program.select, [1, -1], "negative row"),
        (program.select, [], "at least one row"),
        (program.select, [True, False], "as integers"),
        (program.select, [[0], [0, 1]], "as integers"),
    ]:
        with pytest.raises(ircomp.Error, match=message):
            change(given)
    np.testing.assert_array_equal(program["main"](x), np.tile(x, 2))


@BOTH_WAYS
def test_recurrent_state_is_selected_but_not_truncated(make):
    program, x = make(TOTAL, state=PAIR), np.float32([[1, 2, 3], [4, 5, 6]])
    program["main"](x)
    with pytest.raises(ircomp.Error, match="cannot truncate the state 'past': calls do not just"):
        program.truncate(0)
    program.select([1, 1, 0])
    np.testing.assert_array_equal(program["main"](x[[0, 1, 0]]), x[[1, 1, 0]] + x[[0, 1, 0]])


@BOTH_WAYS
@pytest.mark.parametrize(
    "body",
    [
        "present = Concat<axis = 1>(x, past)",
        "older = Neg(past)\n present = Concat<axis = 1>(older, x)",
        "from = Constant<value_ints = [-4]>()\n to = Constant<value_ints = [99999]>()\n"
        "axes = Constant<value_ints = [1]>()\n recent = Slice(past, from, to, axes)\n"
        "present = Concat<axis = 1>(recent, x)",
    ],
)
def test_state_that_is_not_just_appended_to_is_not_truncated(make, body):
    with pytest.raises(ircomp.Error, match="cannot truncate the state 'past'"):
        make(model("batch, before", body), state=PAIR).truncate(0)


@BOTH_WAYS
def test_a_fixed_batch_and_a_program_without_state_are_refused(make):
    fixed = make(model("1, before", "present = Concat<axis = 1>(past, x)", "1, count"), state=PAIR)
    with pytest.raises(ircomp.Error, match="'past': it shares no dynamic batch dim"):
        fixed.select([0, 0])
    stateless = make(TOTAL).copy()
    for change, given in ((stateless.select, [0]), (stateless.truncate, 0)):
        with pytest.raises(ircomp.Error, match="has no state"):
            change(given)


CALLER = """
#include <stdio.h>
#include "history.h"

static void append(history_context *context, float *x, int64_t batch) {
    ircomp_tensor argument = {x, {batch, 1}}, result = {NULL, {0}};
    if (history_call_main(context, &argument, &result)) puts(history_context_error(context));
    else {
        for (int n = 0; n < result.sizes[0] * result.sizes[1]; n++)
            printf("%g ", ((float *)result.data)[n]);
        puts("");
        history_result_free(result.data);
    }
}

int main(void) {
    history_context *first = history_context_create(1), *second = history_context_create(1);
    append(first, (float[]){1, 2}, 2);
    append(first, (float[]){3, 4}, 2);
    if (history_context_copy(second, first) || history_context_copy(first, first)) return 1;
    if (history_context_truncate(first, 1)) return 2;
    if (history_context_select(second, (int64_t[]){1, 1, 0}, 3)) return 3;
    if (history_context_truncate(first, 2)) puts(history_context_error(first));
    append(first, (float[]){5, 6}, 2);
    append(second, (float[]){7, 8, 9}, 3);
    history_context_destroy(first);
    history_context_destroy(second);
    return 0;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
@pytest.mark.parametrize("name", ["history.so", "history.o"])
def test_in_c(tmp_path, name):
    oldest = "x86-64-v2" if host_target().arch == "x86_64" else "armv8-a"
    ircomp.build(HISTORY, tmp_path / name, state=PAIR, target=[oldest, "host"])
    (tmp_path / "caller.c").write_text(CALLER)
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-lm", "-pthread", "-o", "caller"]
    subprocess.run(["cc", "caller.c", tmp_path / name, *flags], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "caller"], capture_output=True, text=True, check=True)
    assert [line.strip() for line in printed.stdout.splitlines()][2:] == [
        "cannot truncate to more than the state's length: 2 is more than 1",
        "1 5 2 6",
        "2 4 7 2 4 8 1 3 9",
    ]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it was compiled for x86-64")
def test_a_released_library_says_that_it_cannot_branch():
    stored = Path(__file__).parents[1] / "stored" / "bd42a04" / "stateful.pickle.gz"
    program = pickle.loads(gzip.decompress(stored.read_bytes()))
    for change in (program.copy, lambda: program.truncate(0), lambda: program.select([0])):
        with pytest.raises(ircomp.Error, match=r"too old to .* its state: compile it again"):
            change()
