"""WebAssembly modules and their loaders, in Node."""

import math
import shutil

import numpy as np
import onnx
import pytest
from commands import EXAMPLES, command
from in_node import MISSING, call_in_node, evaluate
from test_imports import VECTORS, every_op

import ircomp
from ircomp.backend.formats import wasm
from ircomp.backend.library import write_library
from ircomp.backend.llvm import libm
from ircomp.pipeline import generate
from ircomp.targets import Options, parse_target

pytestmark = pytest.mark.skipif(bool(MISSING), reason=str(MISSING))
HEAD = '<ir_version: 8, opset_import: ["" : 17]>'


def generated(text):
    return generate(ircomp.parse(text), Options(parse_target("wasm32")))[0]


def built(folder, graph, name="m.wasm", **options):
    model = onnx.parser.parse_model(HEAD + graph) if isinstance(graph, str) else graph
    ircomp.build(model, folder / name, **options)
    return folder / name


def test_the_command_writes_a_module_that_stands_alone(tmp_path):
    module = tmp_path / "a b#1.wasm"
    assert command("compile", EXAMPLES / "dense.ir", "-o", module).status == 0
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".mjs", ".mts", ".wasm"]
    assert "load it from JavaScript" in command("run", module).err
    script = """
    const bytes = (await import("node:fs")).readFileSync(given);
    const whole = new WebAssembly.Module(bytes);
    assert.deepEqual(WebAssembly.Module.imports(whole), []);
    const { memory, a_b_1_description } = new WebAssembly.Instance(whole).exports;
    assert.equal(Buffer.from(memory.buffer, a_b_1_description(), 4).toString(), '{"in');
    await assert.rejects(load(bytes.subarray(0, -1)), /ends too early/);
    await assert.rejects(load(new Response("<!doctype html>")), /that file is not a b#1.wasm/);
    await assert.rejects(load(`${given}.absent`), /ENOENT/);
    const models = await Promise.all([undefined, given, bytes, new Response(bytes)].map((x) => load(x)));
    const x = { data: new Float32Array([1, 2, 3, 4, 5, 6, 7, 8]), shape: [2, 4] };
    return models.map((model) => [...Object.values(model.main([x]))[0].data]);"""
    assert evaluate(module, script, str(module)) == [[1.5, 0, 10, 9.5, 17, 18]] * 4


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    graph = """g (float[n] table, int64[m] at, float scale) => (float[m] y, int64[1, ?] where) {
        picked = Gather(table, at)
        y = Mul(picked, scale)
        where = NonZero(y)
    }"""
    return built(tmp_path_factory.mktemp("lookup"), graph)


def test_names_dynamic_sizes_and_errors(lookup):
    script = """
    const { main } = await load();
    const table = { data: new Float32Array([9, 0, 1, 2]).subarray(1), shape: [3] };
    const at = (...data) => ({ data, shape: [data.length] });
    const first = main({ scale: 2, table, at: at(2, 0, -2) });
    assert.throws(() => main([table, at(3), 2]), /Gather.*(index|range)/s);
    assert.throws(() => main([table, at(0.5), 2]), /has the element 0.5, which is no i64/);
    assert.throws(() => main([table, table, 2]), /\\(at\\) of main must have its data in a BigInt64Array/);
    assert.throws(() => main([{ ...table, shape: [4] }, at(0), 2]), /has 3 numbers/);
    assert.throws(() => main([{ ...table, shape: [1, 3] }, at(0), 2]), /must have the shape \\[n\\]/);
    assert.throws(() => main([table.data, at(0), 2]), /must be { data, shape }/);
    assert.throws(() => main({ table, scale: 2 }), /\\(at\\) of main is missing/);
    assert.throws(() => main({ table, tabel: 2 }), /tabel is no argument/);
    assert.throws(() => main(table, at(0), 2), /data,shape is no argument/);
    assert.deepEqual(main([table, at(), 1]).where.shape, [1, 0]);
    assert.deepEqual(first, {
      y: { data: new Float32Array([4, 0, 2]), shape: [3] },
      where: { data: new BigInt64Array([0n, 2n]), shape: [1, 2] },
    });
    return true;"""
    assert evaluate(lookup, script)


def test_memory_grows_is_used_again_and_may_run_out(lookup):
    script = """
    let memory;
    const instantiate = WebAssembly.instantiate;
    WebAssembly.instantiate = async (code) => {
      const made = await instantiate(code);
      memory = made.instance.exports.memory;
      return made;
    };
    const model = await load();
    const call = (context, count) => context.main([
      { data: [3], shape: [1] }, { data: new BigInt64Array(count), shape: [count] }, 2]);
    const sizes = [memory.buffer.byteLength];
    for (let round = 0; round < 12; round++) {
      const context = model.context();
      for (const count of [10, 300000 - round, 70000]) {
        const { y, where } = call(context, count);
        assert.deepEqual([y.data.at(-1), where.data.at(-1)], [6, BigInt(count - 1)]);
      }
      context.destroy();
      assert.throws(() => call(context, 1), /destroyed/);
      sizes.push(memory.buffer.byteLength);
    }
    assert.throws(() => call(model, 3000000), /out of memory/);
    assert.equal(call(model, 5).y.data[4], 6);
    return sizes;"""
    first, *later = evaluate(lookup, script, flags=["--wasm-max-mem-pages=512"])
    assert first < later[0] == later[-1]


def test_state(tmp_path):
    graph = """g (float[b, n] x, float[b, p] past) => (float[b, 1] y, float[b, all] present) {
        present = Concat<axis = 1>(past, x)
        y = ReduceMean<axes = [1]>(present)
    }"""
    script = """
    const model = await load();
    const call = (context, ...rows) =>
      [...context.main([{ data: rows.flat(), shape: [rows.length, rows[0].length] }]).y.data];
    const seen = [call(model, [1, 3], [10, 30])];
    const branch = model.copy();
    assert.throws(() => branch.truncate(3), /more than the state's length/);
    assert.throws(() => branch.truncate(2 ** 32), RangeError);
    assert.throws(() => branch.select([2]), /after the state's last/);
    branch.truncate(1);
    branch.select([1, 1, 0]);
    seen.push(call(branch, [0], [2], [5]), call(model, [5], [5]), call(model.context(), [7]));
    model.reset();
    return [...seen, call(model, [8])];"""
    module = built(tmp_path, graph, state={"past": "present"})
    assert evaluate(module, script) == [[2, 20], [5, 6, 3], [3, 15], [7], [8]]


def test_users_names_stay_text(tmp_path):
    names = ['"]; throw 1; //\n\u2028*/ `${x}` é', "__proto__"]
    ports = [[onnx.helper.make_tensor_value_info(name, 1, [names[0]])] for name in names]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Neg", names[:1], names[1:])], "g", ports[0], ports[1] * 2
    )
    model = onnx.helper.make_model(graph)
    onnx.helper.set_model_props(model, {names[0]: names[0]})
    ircomp.build({"then": model, "reset": model}, module := tmp_path / "m.wasm")
    script = """
    const model = await load();
    model.reset();
    const results = model.functions.then({ [given[0]]: { data: [2], shape: [1] } });
    return [Object.entries(results).map(([name, { data }]) => [name, ...data]), Object.keys(model.functions)];"""
    assert evaluate(module, script, names) == [[["__proto__", -2]], ["then", "reset"]]
    declarations = module.with_suffix(".d.mts").read_text("ascii")
    assert r'"\"]; throw 1; //\n\u2028*/ `${x}` \u00e9": Input<Float32Array>;' in declarations
    assert declarations.count('"__proto__": Tensor') == 2  # Once for each function.


def test_random_numbers_differ_from_load_to_load(tmp_path):
    module = built(tmp_path, "g () => (float[4] y) { y = RandomUniform<shape = [4]>() }")
    script = """
    const [one, other] = [await load(), await load()];
    return [one, one, one.context(), other].map((model) => `${model.main().y.data}`);"""
    assert len(set(evaluate(module, script))) == 4


def test_every_scalar_op_links(tmp_path):
    text = "\n".join([*map(every_op, ["f16", "f32", "f64"]), VECTORS])
    write_library(generated(text), tmp_path / "m.wasm")
    assert evaluate(tmp_path / "m.wasm", "return (await load()).f64([1, 2]) !== undefined")


FUNCTIONS = {
    **{name: getattr(np, name) for name in "exp exp2 expm1 log log2 log10 log1p cbrt".split()},
    **{name: getattr(np, name) for name in "sin cos tan sinh cosh tanh".split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan sinh cosh tanh".split()},
    **{name: np.vectorize(getattr(math, name)) for name in ("erf", "erfc")},
    "round": lambda x: np.copysign(np.trunc(x) + np.trunc(2 * np.modf(x)[0]), x),
}
PAIRS = {"math.powf": np.power, "math.atan2": np.arctan2, "arith.remf": np.fmod}


def test_the_generated_mathematics_agrees_with_numpy():
    rng = np.random.default_rng(0)
    special = np.array(
        [0, 0.5, 1, 2, 3, 2.5, 1e3, 709.7, 710.4, 745, 1e-310, 1e308, np.inf, np.nan]
    )
    special = np.concatenate([special, -special])
    spread = [rng.standard_normal(300) * scale for scale in (0.5, 3, 30, 300)]
    spread += [rng.standard_normal(300) * 10.0 ** rng.integers(-n, n, 300) for n in (20, 300)]
    x = np.concatenate([np.repeat(special, len(special)), *spread])
    y = np.concatenate([np.tile(special, len(special)), rng.permutation(np.concatenate(spread))])
    lines = [f"math.{name} %x" for name in FUNCTIONS] + [f"{name} %x, %y" for name in PAIRS]
    kind, types = "tensor<?xf64>", ", ".join(["tensor<?xf64>"] * len(lines))
    text = f"""func.func @main(%x: {kind}, %y: {kind}) -> ({types}) {{
      {" ".join(f"%r{n} = {line} : {kind}" for n, line in enumerate(lines))}
      return {", ".join(f"%r{n}" for n in range(len(lines)))} : {types}
    }}"""
    (results,) = call_in_node(generated(text), [("main", [x, y])])
    with np.errstate(all="ignore"):
        expected = [f(x) for f in FUNCTIONS.values()] + [f(x, y) for f in PAIRS.values()]
    for line, found, wanted in zip(lines, results, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-14, atol=1e-322, err_msg=line)
        np.testing.assert_array_equal(*(np.signbit(a[wanted == 0]) for a in (found, wanted)), line)


def test_a_function_that_cannot_be_generated_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.delitem(libm.FUNCTIONS, "tanf")
    with pytest.raises(ircomp.Error, match="the code needs tanf"):
        built(tmp_path, "g (float[n] x) => (float[n] y) { y = Tan(x) }")
    assert not list(tmp_path.iterdir())


def test_a_model_past_the_address_space_is_refused(tmp_path):
    code = generated((EXAMPLES / "dense.ir").read_text())
    code.weights.size = wasm.MOST_BYTES - 64
    with pytest.raises(ircomp.Error, match=r"take 4\.00 GiB, and WebAssembly addresses only 4"):
        write_library(code, tmp_path / "m.wasm")
    assert not list(tmp_path.iterdir())


def test_a_missing_linker_is_named_with_the_way_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(ircomp.Error, match="apt install lld"):
        ircomp.build(EXAMPLES / "dense.ir", tmp_path / "m.wasm")
