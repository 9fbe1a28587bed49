"""A model's names and types reach Python, the commands and the header, and stay text there."""

import shutil
import subprocess

import numpy as np
import onnx
import pytest
from commands import command, output
from onnx import helper
from onnx_models import model_of, node

import ircomp

A, B = np.uint8([200, 7]), np.uint8([100, 2])
ODD_NAMES = [
    '*/ #error "x" /* ??/',
    "</script><img src=x>",
    'a"\n}\ndefine void @f() {\\',
    "%0 {0} %s é名\x1b[2J",
    "a=b",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = [node("Div", "a b", "quotient", name="divide"), node("Greater", "a b", "is_more")]
    model = model_of(
        nodes, {"a": A, "b": B}, ["quotient", "is_more"], dims={"a": ["n"], "b": ["n"]}
    )
    onnx.save(model, "m.onnx")
    return tmp_path


def through_a_library(path):
    output("compile", path, "-o", "m.so")
    return ircomp.load("m.so")


def through_text(path):
    return ircomp.interpret(ircomp.parse(str(ircomp.read(path))))


@pytest.mark.parametrize("engine", [through_a_library, through_text])
def test_arguments_and_results_have_names_and_signs(engine):
    main = engine("m.onnx")["main"]
    quotient, is_more = results = main(b=B, a=A)
    assert (quotient.dtype, quotient.tolist(), is_more.tolist()) == (np.uint8, [2, 3], [True, True])
    assert results["is_more"] is is_more and main(A, b=B)["quotient"].tolist() == [2, 3]
    for call, message in [
        (lambda: main(a=A), "'b' is missing: @main takes 'a', 'b'"),
        (lambda: main(A, a=A), "'a' is given twice"),
        (lambda: main(a=A, c=B), "'c' is not an argument"),
        (lambda: main(A.view(np.int8), B), r"\(%a\) of @main must be tensor<\?xui8>, not int8"),
        (lambda: results["y"], "there is quotient, is_more"),
    ]:
        with pytest.raises(ircomp.Error, match=message):
            call()


def test_the_commands_use_the_names(folder):
    np.save("a.npy", A)
    np.save("b.npy", B)
    printed = output("run", "m.onnx", "--input", "b=b.npy", "--input", "a=a.npy")
    assert printed.startswith("quotient: 2xui8\n[2 3]\nis_more: 2xi1\n")
    assert "'c' is not an argument" in command("run", "m.onnx", "--input", "c=a.npy").err
    assert "Div 'divide'" in output("explain", "m.onnx")
    assert "Div 'divide'" in output("run", "m.onnx", "--profile", "--dim", "n=4")
    output("compile", "m.onnx", "-o", "m.o")
    header = (folder / "m.h").read_text()
    assert "arguments[1] %b: tensor<?xui8>" in header
    assert "uint8_t; sizes [n]" in header and "results[0] %quotient" in header


def test_any_text_is_a_name(folder):
    ids, *dims = ODD_NAMES[0], *ODD_NAMES[1:3]
    inputs = {ids: np.array([[0, 1]]), ODD_NAMES[4]: np.float32([5, 6])}
    nodes = [
        helper.make_node("Gather", [ODD_NAMES[4], ids], [name], name=name)
        for name in ODD_NAMES[1:4]
    ]
    onnx.save(model_of(nodes, inputs, ODD_NAMES[1:4], dims={ids: dims}), "odd.onnx")
    for engine in (through_text, through_a_library):
        main = engine("odd.onnx")["main"]
        assert [main(**inputs)[name].tolist() for name in ODD_NAMES[1:4]] == [[[5, 6]]] * 3
    with pytest.raises(ircomp.Error, match=r"</script><img src=x>.*out of range"):
        main(**inputs | {ids: np.array([[2]])})

    given = []
    for number, (name, x) in enumerate(inputs.items()):
        np.save(f"{number}.npy", x)
        given = ["--input", f"{name}={number}.npy", *given]
    assert "%0 {0} %s é名?[2J: 1x2xf32\n[[5. 6.]]" in output("run", "m.so", *given)
    assert "\x1b" not in output("explain", "odd.onnx")
    output("explain", "odd.onnx", "--html", "page.html")
    assert "<img" not in (folder / "page.html").read_text()
    assert "\ndefine void @f()" not in output("opt", "odd.onnx", "--emit", "llvm")
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    subprocess.run(["cc", "-std=c99", "-Wall", "-Werror", "-fsyntax-only", "m.h"], check=True)
