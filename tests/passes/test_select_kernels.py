"""The printed plan binds: its code is emitted, or else it is refused at its place."""

import re
from collections import Counter

import hypothesis
import numpy as np
import pytest
from commands import EXAMPLES
from onnx_models import by_reference, model_of, node

import ircomp
from ircomp import pipeline
from ircomp.analysis.bodies import as_contraction
from ircomp.backend.library import jit
from ircomp.loops import nodes
from ircomp.loops.printer import loops_text
from ircomp.loops.strategies import STRATEGIES, dots, vector_loops
from ircomp.targets import Options, host_target, parse_target
from ircomp.testing import programs

HOST = Options(host_target())


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def planned(module, options=HOST):
    return str(pipeline.run_passes(module, pipeline.PASSES, options))


def kernel_calls(body):
    for statement in body:
        if isinstance(statement, nodes.Multiply):
            yield statement
        yield from kernel_calls(getattr(statement, "body", ()))


def matrix_strategies(launch):
    calls = list(kernel_calls(launch.body))
    if any(isinstance(call.rhs.buffer.value, nodes.Prepared) for call in calls):
        return {"winograd"}  # It computes some tiles directly.
    return {"scaled" if call.scales else "gemm" for call in calls}


@pytest.fixture
def check_plan(monkeypatch):
    """It gives the strategies of a module. Matrix kernels are told from the loops themselves."""
    ran = {}

    def spy(module, name, strategy):
        lower = getattr(module, name)

        def noting(given):
            ran[given.stage.op] = strategy
            return lower(given)

        monkeypatch.setattr(module, name, noting)

    spy(dots, "_lower", "dots")
    spy(vector_loops, "lower_reduction", "vector-loops")

    def check(module, options=HOST):
        text, seen = planned(module, options), []
        for lowered in pipeline.generate(ircomp.parse(text), options, passes=())[1]:
            for op, versions in lowered.dispatches.items():
                ops = list(filter(as_contraction, lowered.repeats[op].first.regions[0].ops))
                printed = [x.kind.kernel.strategy for x in ops]
                assert printed == [
                    x.kind.kernel.strategy for x in op.regions[0].ops if as_contraction(x)
                ]
                if not versions[-1].launches:
                    continue
                emitted = {ran[x] for x in ops if x in ran}
                emitted = emitted.union(*map(matrix_strategies, versions[-1].launches))
                assert {re.sub(r"-\d", "", name) for name in printed} == emitted
                assert all(ran.get(x, name) == name for x, name in zip(ops, printed))
                seen += printed
        return seen

    return check


def product(rows=20, columns=48, dims=None, constant=True):
    inputs, weights = {"x": normal(rows, 64)}, {"w": normal(64, columns)}
    inputs, weights = (inputs, weights) if constant else (inputs | weights, {})
    return model_of([node("MatMul", "x w", "y")], inputs, ["y"], weights, dims=dims), inputs


def convolution():
    inputs, steps = {"x": normal(1, 64, 24, 24)}, [node("Conv", "x w", "y", pads=[1, 1, 1, 1])]
    return model_of(steps, inputs, ["y"], {"w": normal(32, 64, 3, 3)}), inputs


def attention(length=80):
    inputs = {name: normal(2, length, 16) * n for n, name in enumerate("qkv", 1)}
    steps = [
        node("Transpose", "k", "t", perm=[0, 2, 1]),
        node("MatMul", "q t", "s"),
        node("Add", "s mask", "m"),
        node("Softmax", "m", "p"),
        node("MatMul", "p v", "y"),
    ]
    mask = np.triu(np.full((length, length), -np.inf, np.float32), 1)
    return model_of(steps, inputs, ["y"], {"mask": mask}), inputs


@pytest.mark.parametrize("target", ["x86-64-v3", "armv8.6-a+i8mm+bf16"])
def test_the_examples_run_what_is_printed(target, check_plan):
    options, seen = Options(parse_target(target)), Counter()
    modules = [ircomp.read(path) for path in sorted(EXAMPLES.glob("*.ir"))]
    modules += [ircomp.read(model) for model, _ in (convolution(), product(77, 2), attention())]
    for module in modules:
        seen.update(check_plan(module, options))
    seen.update(check_plan(ircomp.read(product(1, constant=False)[0]), options))
    seen.update(check_plan(ircomp.read(product()[0]), Options(options.target, precision="int4")))
    assert set(STRATEGIES) - set(seen) <= {"winograd-4"}


@pytest.mark.slow
def test_random_programs_run_what_is_printed(check_plan):
    seen = Counter()

    @hypothesis.settings(
        max_examples=25,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs())
    def check(case):
        seen.update(check_plan(case.module))

    check()
    assert seen["gemm"] and seen["vector-loops"]


def edited(model, *changes):
    text = planned(ircomp.read(model))
    for pattern, replacement in changes:
        text, count = re.subn(pattern, replacement, text, count=1)
        assert count, pattern
    return text


def only(strategy):
    """An edit that leaves all but the tile and the strategy to be decided again."""
    return (
        r'strategy = "[\w-]+", (instruction.*?rhs = \d)(?:[^{}]|\{[^{}]*\})*',
        rf'strategy = "{strategy}", \1',
    )


EDITS = {
    "a panel": (product(), [(r'sources = \["memory"', 'sources = ["panel"')], r"scratch\[.*= %x"),
    "blocks": (product(), [(r"blocks = \[.*?\]", "blocks = [0, 0, 16]")], "round from 0 to 4"),
    "dots": (product(), [only("dots")], "for group"),
    "vector loops": (product(), [only("vector-loops")], "reduce"),
    "direct": (convolution(), [only("gemm")], r"segments = [39]"),
    "smaller tiles": (convolution(), [only("winograd-4")], r"position from 0 to 16"),
    "rows": (attention(), [(r"\{rows = \d+", "{rows = 12")], r"6 floordiv size"),
    "all keys": (attention(200), [("keys = true", "keys = false")], r"\A(?![\s\S]*let first)"),
    "a version": (
        product(dims={"x": ["m", 64]}),
        [('tasks = "blocks"', 'tasks = "blocks", versions = [{when = "M == 1"}]')],
        "// if",
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_plan_gets_its_code(name):
    (model, inputs), changes, sign = EDITS[name]
    usual = loops_text(pipeline.generate(ircomp.parse(edited(model)), HOST)[1])
    generated, lowered = pipeline.generate(ircomp.parse(edited(model, *changes)), HOST)
    assert loops_text(lowered) != usual
    assert re.search(sign, loops_text(lowered)) and not re.search(sign, usual)
    (expected,) = by_reference(model, inputs)
    np.testing.assert_allclose(jit(generated, 2)["main"](**inputs), expected, 1e-3, 1e-3)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        (product(), only("scaled"), "scaled cannot compute this"),
        (product(), only("winograd-6"), "winograd-6 cannot compute this"),
        (product(), only("fast"), "unknown strategy 'fast'"),
        (product(), ("gemm", "dots"), "dots cannot have sources"),
        (product(), ("rhs = 1", "rhs = 0"), "operand 0 is not the one"),
        (product(), (r"vectors = \d", "vectors = 9"), "vectors must be 1 to 8"),
        (product(), (r"vectors = \d", "vectors = 5"), 'cannot have sources.*only.*"panel"'),
        (product(), ('tasks = "blocks"', 'tasks = "loops"'), 'tasks = "loops", only "blocks"'),
        (product(), ("tasks", "task"), "'task' is not among the fields"),
        (product(), (r"blocks = \[", "blocks = [1, "), "the rows, the columns and the depth"),
        (product(), (r"blocks = \[", "blocks = [-"), "out of range"),
        (product(), ("tasks", "attention = {rows = 4}, tasks"), "not the first of an attention"),
        (product(), ("tasks", 'versions = [{when = "rainy"}], tasks'), "unknown condition"),
        (product(200, 1000, constant=False), ('"panel"', '"memory"'), "cannot have sources"),
        (attention(), only("dots"), "dots cannot compute this"),
    ],
)
def test_a_plan_that_cannot_run_is_a_located_error(case, change, message):
    text = edited(case[0], change)
    with pytest.raises(ircomp.Error, match=message) as raised:
        pipeline.generate(ircomp.parse(text), HOST)
    assert "ircomp.kernel" in text.splitlines()[raised.value.location.line - 1]


def test_a_kernel_outside_a_dispatch_is_not_ignored():
    text = (EXAMPLES / "matmul.ir").read_text()
    stated = 'linalg.matmul {ircomp.kernel = {strategy = "dots"}}'
    with pytest.raises(ircomp.Error, match="is in no dispatch"):
        ircomp.compile(ircomp.parse(text.replace("linalg.matmul", stated)))


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ir")), ids=lambda path: path.name)
def test_planning_again_changes_no_plan(path):
    text = planned(ircomp.read(path))
    plans = [re.findall(r"ircomp\.kernel.*\}\}", x) for x in (text, planned(ircomp.parse(text)))]
    assert plans[0] == plans[1]


def test_only_an_rhs_that_a_loop_reads_again_is_read_in_turns():
    inputs = {"x": normal(5, 1, 32)}
    weights = {"w": normal(1, 64, 32), "r": normal(1, 64, 64)}
    recurrent = model_of([node("RNN", "x w r", "y", hidden_size=64)], inputs, ["y"], weights)
    assert planned(ircomp.read(recurrent)).count("alternates = true") == 1
    assert "alternates" not in planned(ircomp.read(product(1)[0]))
