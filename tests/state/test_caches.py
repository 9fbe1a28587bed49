"""A cache that grows is encoded and appended to in place, however a model spells its attention."""

import numpy as np
import pytest
from onnx_models import assert_same, model_of, node

import ircomp
from ircomp import pipeline
from ircomp.backend.library import jit
from ircomp.passes.state_pairs import with_state
from ircomp.plan.memory import is_appended_in_place
from ircomp.targets import Options, host_target, parse_target

HEADS, DEPTH = 4, 16
STATE = {"past.*": "present.*"}
#: For each spelling, the heads of the key and of the value.
SHARED = {"Concat": 2, "Attention": 2, "MultiHeadAttention": HEADS, "GroupQueryAttention": 2}
BY_HAND = [
    node("Reshape", "q heads", "q4"),
    node("Transpose", "q4", "query", perm=[0, 2, 1, 3]),
    *(
        step
        for x in "kv"
        for step in (
            node("Reshape", f"{x} heads", f"{x}4"),
            node("Transpose", f"{x}4", f"new.{x}", perm=[0, 2, 1, 3]),
            node("Concat", f"past.{x} new.{x}", f"present.{x}", axis=2),
            node("Unsqueeze", f"present.{x} two", f"{x}5"),
            node("Expand", f"{x}5 repeats", f"{x}.repeated"),
            node("Reshape", f"{x}.repeated merged", f"{x}.all"),
        )
    ),
    node("Transpose", "k.all", "k.turned", perm=[0, 1, 3, 2]),
    node("MatMul", "query k.turned", "products"),
    node("Mul", "products scale", "scaled"),
    node("Add", "scaled mask", "scores"),
    node("Softmax", "scores", "weights"),
    node("MatMul", "weights v.all", "y4"),
    node("Transpose", "y4", "y.turned", perm=[0, 2, 1, 3]),
    node("Reshape", "y.turned joined", "y"),
]
CONSTANTS = {
    "heads": [0, 0, -1, DEPTH], "two": [2], "repeats": [1, 1, 2, 1, 1], "joined": [0, 0, -1],
    "merged": [0, HEADS, -1, DEPTH], "scale": np.float32(DEPTH**-0.5),
}  # fmt: skip


def decoder(form, **dims):
    """Causal attention over a cache, as a module with state."""
    shared, outputs, runtime = SHARED[form], "y present.k present.v", f"com.microsoft.{form}"
    shapes = {"q": ["batch", "count", HEADS * DEPTH]}
    shapes |= {x: ["batch", "count", shared * DEPTH] for x in "kv"}
    shapes |= {f"past.{x}": ["batch", shared, "past", DEPTH] for x in "kv"}
    if form == "Concat":
        nodes, shapes["mask"] = BY_HAND, ["count", "total"]
    elif form == "Attention":
        heads = {"q_num_heads": HEADS, "kv_num_heads": shared}
        nodes = [node(form, "q k v - past.k past.v", outputs, is_causal=1, **heads)]
    elif form == "MultiHeadAttention":
        inputs = "q k v - - - past.k past.v"
        nodes = [node(runtime, inputs, outputs, num_heads=HEADS, unidirectional=1)]
    else:
        inputs, heads = "q k v past.k past.v last total", {"num_heads": HEADS}
        nodes = [node(runtime, inputs, outputs, kv_num_heads=shared, **heads)]
        shapes |= {"last": ["batch"], "total": []}
    types = {x: np.zeros((), np.int32 if x in ("last", "total") else np.float32) for x in shapes}
    model = model_of(nodes, types, outputs.split(), CONSTANTS, 23, shapes)
    return with_state(ircomp.read(model, dims), STATE)


class Text:
    """Random queries, keys and values for each position, and NumPy's attention over all of them."""

    def __init__(self, form, batch, length=300):
        rng, heads = np.random.default_rng(batch), (HEADS, SHARED[form], SHARED[form])
        self.parts = [rng.standard_normal((batch, length, n * DEPTH), np.float32) for n in heads]
        q, k, v = (
            x.reshape(batch, length, n, DEPTH).swapaxes(1, 2).repeat(HEADS // n, 1)
            for x, n in zip(self.parts, heads)
        )
        self.mask = np.float32(np.where(np.tri(length), 0, -np.inf))
        weights = np.exp(q @ k.mT * DEPTH**-0.5 + self.mask)
        y = (weights / weights.sum(-1, keepdims=True)) @ v
        self.y = y.swapaxes(1, 2).reshape(batch, length, -1)

    def check(self, program, starts, count):
        """Each batch goes on from its own start, or all from one."""
        rows = np.arange(len(self.y))[:, None]
        places = np.broadcast_to(starts, len(rows))[:, None] + np.arange(count)
        total = places.max() + 1
        given = {name: x[rows, places] for name, x in zip("qkv", self.parts)}
        given |= {"mask": self.mask[total - count : total, :total]}
        given |= {"last": np.int32(places[:, -1]), "total": np.array(total, np.int32)}
        ports = program.signatures["main"].arguments
        y = program["main"](*(given[port.name] for port in ports))
        assert_same([y], [self.y[rows, places]])

    def check_steps(self, program, counts):
        for start, count in zip(np.cumsum([0, *counts]), counts):
            self.check(program, start, count)


def in_place(module, target=None, **options):
    """Compile, and check that both caches are encoded and extended where they lie."""
    options = Options(target or host_target(), poison_padding=True, **options)
    encoded = pipeline.run_passes(module, pipeline.PORTABLE_PASSES, options)
    assert [type.encoding.growing is not None for type in encoded.globals.values()] == [True] * 2
    generated, (main,) = pipeline.generate(encoded, options, passes=pipeline.TARGET_PASSES)
    assert sum(is_appended_in_place(op, main.buffers) for op in main.dispatches) == 2
    return jit(generated, 2)


#: Up to a tile of 64 positions, onto its end, past it, and across several; the memory grows too.
COUNTS = [5, 1, 56, 1, 1, 1, 1, 70, 1, 130, 1]


@pytest.mark.parametrize("form", SHARED)
def test_a_cache_grows_in_place(form):
    program = in_place(decoder(form))
    for batch in (3, 1):
        Text(form, batch).check_steps(program, COUNTS)
        program.reset()


@pytest.mark.parametrize("form", ["Concat", "GroupQueryAttention"])
def test_nothing_outside_a_cache_is_touched(form):
    program = in_place(decoder(form, batch=1), guard_pages=True)
    Text(form, 1).check_steps(program, COUNTS)


def test_a_reset_leaves_nothing_in_the_padding():
    program, text = in_place(decoder("Attention", batch=1)), Text("Attention", 1)
    program["main"](*(np.full_like(x, np.nan) for x in text.parts))
    program.reset()
    text.check_steps(program, COUNTS)


def test_grouped_query_attention_keeps_a_length_for_each_batch_and_can_go_back():
    module, text = decoder("GroupQueryAttention"), Text("GroupQueryAttention", 2)
    for program in (in_place(module), ircomp.interpret(module)):
        text.check(program, 0, 66)
        for starts in ([66, 60], [67, 61], [3, 62], [4, 63], [5, 64]):
            text.check(program, starts, 1)
        with pytest.raises(ircomp.Error, match="does not fit in the cache"):
            program["main"](*(x[:, :1] for x in text.parts), np.int32([6, 99]), np.int32(7))
        text.check(program, [6, 65], 1)
        text.check(program, 0, 2)


@pytest.mark.parametrize(
    ("form", "target"),
    [("Concat", "x86-64-v3"), ("GroupQueryAttention", "armv8-a"), ("Attention", "x86-64-v4")],
)
def test_encoded_state_prints_parses_back_and_is_interpreted(form, target):
    module, options = decoder(form), Options(parse_target(target))
    for entry in pipeline.PASSES:
        module = entry.run(module, options)
        if entry.name in ("encode-state", "fuse-encodings", "plan-memory"):
            parsed = ircomp.parse(str(module))
            assert str(parsed) == str(module)
            Text(form, 2, 70).check_steps(ircomp.interpret(parsed), [3, 61, 1])


@pytest.mark.parametrize("stage", ["encode-state", "plan-memory"])
def test_printed_state_compiles_again(stage):
    options = Options(host_target())
    module = pipeline.run_passes(
        decoder("Attention", batch=1), pipeline.passes_until(stage), options
    )
    Text("Attention", 1).check_steps(ircomp.compile(ircomp.parse(str(module))), COUNTS)


def test_a_cache_grows_in_place_on_the_oldest_target():
    target = parse_target("x86-64-v2" if host_target().arch == "x86_64" else "armv8-a")
    Text("Concat", 2).check_steps(in_place(decoder("Concat"), target), COUNTS)
