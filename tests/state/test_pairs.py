"""``--state`` pairs, contexts, resets and failing calls, against NumPy."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import onnx
import pytest
from commands import command, output

import ircomp

ENGINES = pytest.mark.parametrize("engine", [ircomp.interpret, ircomp.compile])
STATE = {"*_in": "*_out"}


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> test {text}')


#: State of each kind: with the arguments' batch, growing, static, a scalar, and two that swap.
#: ``early`` is an index that is checked before any state changes, and ``late`` one after that.
MODEL = parsed("""(
    float[batch, n] x, int64 early, int64 late, float[batch, 1] sum_in, float[batch, past] log_in,
    int64 count_in, float[2] a_in, float[2] b_in
) => (
    float[batch, 1] y, float[batch, 1] sum_out, float[batch, all] log_out, int64 count_out,
    float[2] a_out, float[2] b_out, float[batch, all] seen, int64 calls, float[2] swapped
) <float[2] steps = {1, 10}, int64[1] axis = {1}, int64[1] first = {0}, int64 one = {1}> {
    step = Gather(steps, early)
    scaled = Mul(x, step)
    part = ReduceSum(scaled, axis)
    sum_out = Add(sum_in, part)
    log_out = Concat<axis = 1>(log_in, scaled)
    count_out = Add(count_in, one)
    a_out = Add(b_in, steps)
    b_out = Identity(a_in)
    place = Unsqueeze(late, first)
    picked = Gather<axis = 1>(log_out, place)
    y = Add(picked, sum_out)
    seen = Identity(log_out)
    calls = Identity(count_in)
    swapped = Identity(a_in)
}""")


class ByNumPy:
    def __init__(self):
        self.log, self.count, self.a, self.b = None, 0, np.zeros(2), np.zeros(2)

    def call(self, x, early, late):
        scaled, before = x * [1, 10][early], (self.count, self.a)
        self.log = scaled if self.log is None else np.hstack([self.log, scaled])
        self.count, self.a, self.b = self.count + 1, np.add(self.b, [1, 10]), self.a
        return self.log[:, [late]] + self.log.sum(1, keepdims=True), self.log, *before


@cache
def program_of(engine):
    return engine(MODEL, state=STATE)


def check_call(context, expected, x, early=0, late=0):
    for ours, theirs in zip(
        context["main"](x, early, late), expected.call(x, early, late), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)


@ENGINES
def test_pairs_leave_the_signature(engine):
    signature = program_of(engine).signatures["main"]
    assert [port.name for port in signature.arguments] == ["x", "early", "late"]
    assert [port.name for port in signature.results] == ["y", "seen", "calls", "swapped"]


@ENGINES
@pytest.mark.parametrize("seed", range(5))
def test_random_calls_resets_and_failures_in_several_contexts(engine, seed):
    rng = np.random.default_rng(seed)
    contexts = [program_of(engine).context() for _ in range(3)]
    models, may_refuse = [ByNumPy() for _ in contexts], set()
    for _ in range(80):
        number, action = (
            rng.integers(3),
            rng.choice(["call"] * 6 + ["reset", "early", "late", "batch"]),
        )
        context, expected = contexts[number], models[number]
        batch = rng.integers(1, 4) if expected.log is None else len(expected.log)
        x = np.float32(rng.integers(-9, 10, (batch, rng.choice([1, 2, 700]))))
        if action == "reset":
            context.reset()
            models[number] = ByNumPy()
            may_refuse.discard(number)
            continue
        try:
            if action == "call":
                check_call(context, expected, x, rng.integers(2), rng.choice([0, -1]))
            elif action == "batch" and expected.log is not None:
                with pytest.raises(ircomp.Error, match=r"state|reshape"):
                    context["main"](np.vstack([x, x]), 0, 0)
            elif action != "batch":
                with pytest.raises(ircomp.Error):
                    context["main"](x, *((2, 0) if action == "early" else (0, 10**9)))
                may_refuse |= {number} if action == "late" else set()
        except ircomp.Error as error:
            assert number in may_refuse and "reset the context" in error.message


def test_a_failure_after_a_change_is_refused_until_a_reset():
    context, x = program_of(ircomp.compile).context(), np.ones((2, 3), np.float32)
    context["main"](x, 0, 0)
    with pytest.raises(ircomp.Error, match="Gather"):
        context["main"](x, 0, 6)
    for _ in range(2):
        with pytest.raises(ircomp.Error, match=r"failed after it had changed the state: reset"):
            context["main"](x, 0, 0)
    context.reset()
    check_call(context, ByNumPy(), x)


@ENGINES
def test_another_batch_names_the_state_and_changes_nothing(engine):
    context, expected, x = program_of(engine).context(), ByNumPy(), np.ones((2, 3), np.float32)
    check_call(context, expected, x)
    with pytest.raises(ircomp.Error, match=r"the state 'sum_in' has other sizes"):
        context["main"](x[:1], 0, 0)
    check_call(context, expected, x)


@ENGINES
def test_threads_take_turns_in_one_context_and_a_pickle_starts_afresh(engine):
    context, x = program_of(engine).context(), np.ones((1, 1), np.float32)
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(lambda _: int(context["main"](x, 0, 0)["calls"]), range(40))
        assert sorted(counts) == list(range(40))
    check_call(pickle.loads(pickle.dumps(context)), ByNumPy(), x)


def test_the_commands_take_pairs(tmp_path):
    model = parsed("""(float[1, n] x, float[1, total] mask, float[1, past] log_in)
        => (float[1, total] y, float[1, total] log_out) {
            log_out = Concat<axis = 1>(log_in, x)
            y = Mul(log_out, mask)
        }""")
    onnx.save(model, path := tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", x := np.float32([[1, 2, 3]]))
    flags, inputs = (path, "--state", "log_in=log_out"), ("--input", tmp_path / "x.npy") * 2
    output("compile", *flags, "-o", tmp_path / "model.so")
    printed = ircomp.parse(output("opt", *flags, "--until", "normalize"))
    for program in (ircomp.load(tmp_path / "model.so"), ircomp.interpret(printed)):
        assert program["main"](x, x).tolist() == [[1, 4, 9]]
        assert program["main"](x[:, :1], np.float32([[2] * 4])).tolist() == [[2, 4, 6, 2]]
    assert "[[1. 4. 9.]]" in output("run", *flags, *inputs)
    assert "1x3xf32" in output("run", *flags, *inputs, "--profile")
    explained = output("explain", *flags, *inputs)
    assert "appended to in place" in explained and "?" not in explained


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("past.*=present.*", "no argument matches 'past.*'"),
        ("*_in=*_next", "there is no result 'sum_next' for 'sum_in'"),
        ("count_in=a_out", "'a_out' is tensor<2xf32>, and cannot become 'count_in'"),
        ("a_in=sum_out", "'sum_out' is tensor<?x1xf32>, and cannot become 'a_in'"),
        ("*_in=y", "needs as many * on each side"),
    ],
)
def test_a_wrong_pair_is_an_error_that_lists_the_names(pair, message, tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    outcome = command("compile", tmp_path / "model.onnx", "-o", tmp_path / "x.so", "--state", pair)
    assert outcome.status == 1 and message in outcome.err
    assert all(repr(x.name) in outcome.err for x in (*MODEL.graph.input, *MODEL.graph.output))


@pytest.mark.parametrize("state", ["a_in=a_out", ["a_in"], {"a_in": 3}])
def test_state_must_map_names_to_names(state):
    with pytest.raises(ircomp.Error, match="must map"):
        ircomp.interpret(MODEL, state=state)


@ENGINES
def test_a_result_of_another_size_than_its_static_argument_fails_the_call(engine):
    model = parsed("""(float[n] x, float[2] s_in) => (float[2] y, float[n] s_out) {
        y = Identity(s_in)
        s_out = Neg(x)
    }""")
    main = engine(model, state=STATE)["main"]
    assert main(np.float32([1, 2])).tolist() == [0, 0]
    with pytest.raises(ircomp.Error, match="dimension 0"):
        main(np.float32([1, 2, 3]))
    assert main(np.float32([5, 6])).tolist() == [-1, -2]


@ENGINES
def test_a_window_that_slides_or_shrinks(engine):
    model = parsed("""(float[2, n] x, int64[1] start, int64[1] stop, float[2, past] s_in)
        => (float[2, all] y, float[2, all] s_out) <int64[1] axis = {1}> {
            kept = Slice(s_in, start, stop, axis)
            s_out = Concat<axis = 1>(kept, x)
            y = Neg(s_out)
        }""")
    main, state = engine(model, state=STATE)["main"], np.zeros((2, 0), np.float32)
    for call, (start, stop) in enumerate([(0, 9), (0, 9), (0, 4), (-3, 99), (0, 1)]):
        x = np.arange(6, dtype=np.float32).reshape(2, 3) + 10 * call
        state = np.hstack([state[:, start:stop], x])
        np.testing.assert_array_equal(main(x, np.array([start]), np.array([stop])), -state)
