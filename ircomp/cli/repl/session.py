"""What the REPL's commands do. Each ``do_`` method is one, and its docstring is its help."""

from __future__ import annotations

import inspect
import itertools
import shlex
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import expanduser
from pathlib import Path
from typing import NamedTuple, TypeVar

from ircomp import pipeline
from ircomp.backend.library import jit
from ircomp.cli import arguments, files, outputs
from ircomp.cli.compiling import code_text, compiling
from ircomp.cli.random_inputs import first_call
from ircomp.cli.repl import steps
from ircomp.cli.repl.ahead import future_layouts
from ircomp.cli.run import results_of, results_text
from ircomp.cli.targets import runs_here, target_text
from ircomp.cli.terminal import progress, uses_colour
from ircomp.errors import Error
from ircomp.frontends.mlir.parameters import bind_parameters
from ircomp.interp import Interpreted
from ircomp.ir import Array, Module, Op, Value, highlight
from ircomp.ir.core import printable_name
from ircomp.passes import own
from ircomp.passes.seed import with_seed
from ircomp.pipeline import PASSES, Pass
from ircomp.report.compare import loss, verdict
from ircomp.report.explain import report
from ircomp.report.explain_text import report_text
from ircomp.report.layouts import tilings_of
from ircomp.report.listing import Listing, changes
from ircomp.report.plan import plan_text
from ircomp.report.text import counted, table
from ircomp.sources import without_files
from ircomp.targets import Options, Target, parse_target

T = TypeVar("T")
_CONTEXT_LINES = 3
_LOWER_PRECISION = pipeline.find_pass("lower-precision")


@dataclass(frozen=True)
class State:
    """The module after ``label``. ``done`` counts the passes of the pipeline that have run."""

    label: str
    module: Module
    done: int = 0
    #: The pass that made it.
    entry: Pass | None = None

    @cached_property
    def listing(self) -> Listing:
        return Listing(self.module)

    @property
    def remaining(self) -> Sequence[Pass]:
        """Memory is planned again in any case, since the module may have been changed by hand."""
        return PASSES[min(self.done, len(PASSES) - 1) :]

    def after(self, entry: Pass, options: Options) -> State:
        done = self.done + 1 if self.is_before(entry) else self.done
        return State(entry.name, entry.run(self.module, options), done, entry)

    def is_before(self, entry: Pass) -> bool:
        return not entry.own and entry.name in [x.name for x in PASSES[self.done : self.done + 1]]

    def options_ahead(self, options: Options) -> Options:
        """The user's passes after plan-memory do not run twice."""
        return replace(options, after=()) if self.done == len(PASSES) else options


def _show_ir(text: str) -> None:
    print(highlight.as_ansi(text.rstrip()) if uses_colour() else text.rstrip())


def _parsed(parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ArgumentTypeError as error:
        raise Error(str(error)) from None


def _tile(text: str) -> tuple[int, ...] | None:
    return _parsed(arguments.tile, text) if text else None


class Session:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.history: list[State] = []
        #: What was loaded last, with all that was read since as inputs. Nothing overwrites these.
        self.source = Namespace(file="", **arguments.no_options())

    @property
    def machine(self) -> Target:
        return self.options.target

    @property
    def precision(self) -> str:
        return self.options.precision

    @property
    def original(self) -> State:
        if not self.history:
            raise Error("no program is loaded: type `load FILE`, or paste IR")
        return self.history[0]

    @property
    def state(self) -> State:
        return self.history[-1] if self.history else self.original

    def start(self, name: str, module: Module) -> None:
        self.history = [State(name, module)]
        for signature in files.signatures_of(module).values():
            print(f"loaded {signature}")

    def _advance(self, passes: Sequence[Pass]) -> None:
        for entry in passes:
            old, earlier = self.state, [state.label for state in self.history[1:]]
            with progress(1) as step:
                step(entry.name)
                new = old.after(entry, self.options)
            dispatches = len(new.listing.dispatches())
            outcome = f"{len(new.listing.ops)} ops"
            outcome += f", {counted(dispatches, 'dispatch', 'es')}" if dispatches else ""
            if old.listing.text == new.listing.text:
                outcome = f"no change: {steps.why_idle(entry, old.module, earlier, self.options)}"
            elif new.done == old.done and (reason := steps.obstacle(entry, old.module, earlier)):
                outcome = f"only tidied: {reason}"
            self.history.append(new)
            print(f"{entry.name}: {outcome}")

    def _values(self, name: str) -> list[Value]:
        """``name`` is as it is printed, or as the model spells it."""
        name = name.removeprefix("%")
        for spelling in (name, printable_name(name)):
            if found := self.state.listing.named(f"%{spelling}"):
                return found
        raise Error(f"there is no value %{name} now: `print` shows the names")

    def do_load(self, file: str, *more: str) -> None:
        """load FILE [MORE]...: read an ONNX model, a .pt2 file or MLIR text

        MORE is a file of named weights, NAME=SIZE to fix a dim, or IN=OUT to keep a result as
        state. For example: load model.onnx batch=1 past.*=present.*"""
        if file == "-":
            raise Error("paste the IR instead")
        source = Namespace(file=expanduser(file), **arguments.no_options())
        for word in more:
            if "=" not in word or Path(expanduser(word)).exists():
                source.parameters.append(expanduser(word))
            elif word.rpartition("=")[2].lstrip("-").isdecimal():
                source.dim.append(_parsed(arguments.dim, word))
            else:
                source.state.append(_parsed(arguments.pair, word))
        self.load(source)

    def load(self, source: Namespace) -> None:
        with progress(1) as step:
            step("read")
            module = without_files(files.read_module(source))
        self.source = source
        self.start(Path(source.file).name, module)

    def do_print(self, what: str = "") -> None:
        """print [@F | N | %V]: all, a function, dispatch N, or a value's producers and users

        Weights are left out. Dispatches are counted from 0, and exist after form-dispatches."""
        listing = self.state.listing
        if what in ("", "all"):
            _show_ir(listing.text)
        elif what.removeprefix("@") in listing.functions:
            _show_ir(listing.with_aliases(listing.functions[what.removeprefix("@")]))
        elif what.startswith("@"):
            raise Error(f"there is no {what}: there is @{', @'.join(listing.functions)}")
        elif what.removeprefix("#").isdecimal():
            dispatches, number = listing.dispatches(), int(what.removeprefix("#"))
            if number >= len(dispatches):
                last = len(dispatches) - 1
                known = f"0 to {last}" if dispatches else "none before form-dispatches"
                raise Error(f"there is no dispatch {number}: there are {known}")
            _show_ir(listing.with_aliases(listing.ops[dispatches[number]]))
        else:
            _show_ir(listing.with_aliases("\n".join(map(self._neighbours, self._values(what)))))

    def _neighbours(self, value: Value) -> str:
        listing, op = self.state.listing, value.owner
        name = listing.names[value]
        producers = dict.fromkeys(v.owner for v in (op.inputs if op else ()) if v.owner)
        parts: list[tuple[str, Sequence[Op]]] = [
            (f"what {name} is made from", list(producers)),
            (f"{name}, from {op.location}" if op and op.location else name, [op] if op else []),
            (f"users of {name}", listing.users(value)),
        ]
        lines = [] if op else [f"// {name} is an argument of type {listing.type(value.type)}"]
        for title, ops in parts:
            lines += [f"// {title}", *(listing.ops[other] for other in ops)] if ops else []
        if any(value in function.body.results for function in listing.module.functions):
            lines.append(f"// {name} is returned")
        return "\n".join(lines)

    def do_passes(self) -> None:
        """passes: list the passes, and mark the next one"""
        done = self.state.done if self.history else 0
        marks = ["done"] * done + ["next"] + [""] * len(PASSES)
        rows = []
        for mark, entry in zip(marks, PASSES):
            rows.append(
                ("skip" if entry.name in self.options.skip else mark, entry.name, entry.summary)
            )
            rows += [("own", x.name, x.source) for x in self.options.after if x.place == entry.name]
        rows += [("extra", entry.name, entry.summary) for entry in pipeline.OTHER_PASSES]
        print("\n".join(table(rows, "><<")))

    def do_step(self, name: str = "", tile: str = "") -> None:
        """step [PASS [TILE]]: run the next pass, the one named, or one of your own

        PASS is a name from `passes`, or FILE.py:FUNCTION for a function from a module to a module.
        The file is read again each time, and FILE.py will do if it has one public function.
        TILE is for tile-and-fuse, as in 16,0. A pass out of turn leaves the next one as it was."""
        if not name and self.state.done == len(PASSES):
            raise Error("all passes have run: try `loops`, `asm`, `run` or `undo`")
        if tile and name != pipeline.tile_and_fuse().name:
            raise Error(f"a tile is for {pipeline.tile_and_fuse().name}, not for {name}")
        if own.is_from_file(name):
            self.source.input.append(own.file_of(name))
            self._advance([pipeline.as_pass(own.from_file(name))])
            return
        entry = pipeline.find_pass(name or PASSES[self.state.done].name, _tile(tile))
        is_in_turn = self.state.is_before(entry)
        self._advance(pipeline.arranged([entry], self.options) if is_in_turn else [entry])

    def do_after(self, name: str, source: str) -> None:
        """after PASS FILE.py:FUNCTION: put a pass of your own into the pipeline

        It runs whenever PASS does, as with --after. If PASS has run, the passes are redone."""
        place = pipeline.passes_until(name)[-1]
        mine = own.from_file(source, place.name)
        others = [x for x in self.options.after if (x.place, x.source) != (name, source)]
        self.options = replace(self.options, after=(*others, mine))
        print(f"{mine.name} runs after {name}")
        self._redo_from(place)

    def do_reload(self) -> None:
        """reload: read your passes again, and redo the steps from the first of them"""
        used = [state.entry.own for state in self.history if state.entry and state.entry.own]
        anew = {x: own.from_file(x.source, x.place) for x in (*self.options.after, *used)}
        if not anew:
            raise Error("no pass of your own is loaded: try `after` or `step FILE.py`")
        self.options = replace(self.options, after=tuple(anew[x] for x in self.options.after))
        print(f"read {', '.join(dict.fromkeys(mine.source for mine in anew))}")
        later = list(itertools.dropwhile(lambda x: not (x.entry and x.entry.own), self.history))
        del self.history[len(self.history) - len(later) :]
        for state in later:
            if not (entry := state.entry):
                print(f"undid {state.label}")
            else:
                self._advance([pipeline.as_pass(anew[entry.own]) if entry.own else entry])

    def do_until(self, name: str) -> None:
        """until PASS: go forward or back to just after a pass

        `passes` lists them. Going back drops the steps that came later."""
        passes = pipeline.passes_until(name)
        if self.state.done == len(passes):
            print(f"{name} has run already")
        elif self.state.done > len(passes):
            self.history = [state for state in self.history if state.done <= len(passes)]
            print(f"back at {self.state.label}")
        self._advance(pipeline.arranged(passes[self.state.done :], self.options))

    def do_undo(self) -> None:
        """undo: take back the last pass"""
        if self.state is self.original:
            raise Error("there is nothing to undo")
        print(f"undid {self.history.pop().label}")

    def do_diff(self) -> None:
        """diff: show what the last pass changed

        Indenting and renumbering do not count."""
        if self.state is self.original:
            raise Error("no pass has run yet: try `step`")
        marked = changes(self.history[-2].listing, self.state.listing)
        reach = range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)
        near = {n + step for n, (mark, _) in enumerate(marked) if mark != " " for step in reach}
        if not near:
            print(f"{self.state.label} changed nothing")
            return
        colours = {"+": "\x1b[32m", "-": "\x1b[31m"} if uses_colour() else {}
        for shown, lines in itertools.groupby(enumerate(marked), lambda line: line[0] in near):
            for _, (mark, line) in lines if shown else [(0, (" ", "…"))]:
                text = f"{mark} {line}"
                print(f"{colours[mark]}{text}\x1b[0m" if mark in colours else text)

    def do_target(self, name: str = "") -> None:
        """target [T]: describe the target, or change it and redo the passes that depend on it

        T is host, or a name as `ircomp targets` lists them, such as x86-64-v3."""
        if not name:
            print(target_text(self.machine))
            return
        self.options = replace(self.options, target=parse_target(name))
        print(f"the target is {name}")
        is_exact = self.options.precision == "f32"
        self._redo_from(pipeline.TARGET_PASSES[0] if is_exact else _LOWER_PRECISION)

    def do_precision(self, name: str = "") -> None:
        """precision [P]: show the precision, or change it and redo the passes that depend on it

        P is f32, which is exact, or bf16, int8 or int4."""
        before, self.options = self.options, replace(self.options, precision=name or self.precision)
        print(f"the precision is {self.precision}")
        if self.options != before:
            self._redo_from(_LOWER_PRECISION)

    def _redo_from(self, first: Pass) -> None:
        """Go back to before ``first``, and through the pipeline's passes to the same place."""
        labels = [state.label for state in self.history]
        if first.name not in labels[1:]:
            return
        done, place = self.state.done, labels.index(first.name, 1)
        for before, state in itertools.pairwise(self.history[place - 1 :]):
            is_in_pipeline = state.entry and state.entry.own and state.entry.own.place
            if state.done == before.done and not is_in_pipeline:
                print(f"undid {state.label}")
        del self.history[place:]
        self._advance(pipeline.arranged(PASSES[self.state.done : done], self.options))

    def do_layout(self, name: str) -> None:
        """layout %V: draw a tensor's tiles and their padding

        If it has no layout yet, this shows the one that the coming passes will give it."""
        values, state = self._values(name), self.state
        if not all(value.is_tensor for value in values):
            raise Error(f"{name} is not a tensor")
        found = [t for v in values for t in tilings_of(v, state.module, self.machine)]
        ahead, remover = pipeline.PORTABLE_PASSES[state.done :], ""
        if not found and ahead:
            found, remover = future_layouts(values, state.module, ahead, self.options)
        if not found and remover:
            print(f"{name} gets no layout: it is gone after {remover}")
        elif not found and state.done > len(pipeline.PORTABLE_PASSES):
            hint = "`until fuse-encodings` shows the layouts of constants and inner values"
            print(f"nothing here packs {name}: {hint}")
        elif not found:
            print(f"no pass gives {name} an encoding, so it stays row-major")
        for tiling in dict.fromkeys(found):
            print(f"{name} on {self.machine.name}: {tiling}\n{tiling.drawing()}".rstrip())

    def do_plan(self, tile: str = "") -> None:
        """plan [1,4,7]: show what a tiling would cost, or choose one

        The tile has a size for each loop. Without one, the cost model searches."""
        formed = len(pipeline.passes_until("form-dispatches"))
        state = [state for state in [self.state, *self.history] if state.done < formed][-1]
        if state is not self.state:
            print(f"(for the IR before form-dispatches, at {state.label})")
        passes = pipeline.passes_until(_LOWER_PRECISION.name)[state.done :]
        lowering = [] if self.precision == "f32" else passes
        module = pipeline.run_passes(state.module, lowering, self.options)
        print(plan_text(module, _tile(tile), self.machine))

    def do_explain(self) -> None:
        """explain: list the dispatches that the loaded program compiles to

        It describes the program as it was loaded. For the current IR, use `loops`."""
        if self.state is not self.original:
            print(
                f"(for {self.original.label} as it was loaded, not the IR after {self.state.label})"
            )
        with compiling() as step:
            module = bind_parameters(self.original.module, None)
            generated, functions = pipeline.generate(module, self.options, step)
        for lowered in functions:
            print(report_text(report(lowered, generated), self.machine.name))

    def do_run(self, *given: str) -> None:
        """run [@F] [X.npy]...: run on given or random inputs, and compare with the original

        It interprets the original and the current IR, and compiles the current IR.
        An input is a .npy file or a number, in order or as NAME=X. Where a lower precision
        applies, it gives the error instead of a verdict."""
        state, original = self.state, self.original
        name, *paths = given if given and given[0].startswith("@") else (None, *given)
        signature = files.choose_function(files.signatures_of(state.module), name)
        expanded = [expanduser(str(x)) for x in paths]
        self.source.input += expanded
        loaded = files.load_inputs(signature, expanded)

        def results(call: Callable[..., object]) -> list[Array]:
            return results_of(signature, call(*inputs))

        def judged(found: list[Array], is_lowered: bool) -> str:
            if is_lowered and self.precision != "f32":
                return loss(found, expected, self.precision)
            return verdict(found, expected)

        # Random ops have to draw the same numbers each time.
        before, now = with_seed(original.module, 0), with_seed(state.module, 0)
        inputs, returned = first_call(Interpreted(before, self.machine), signature.name, loaded)
        expected = results_of(signature, returned)
        print(f"the original, interpreted{' on random inputs' if inputs and not paths else ''}:")
        print(results_text(signature, expected))
        if state is not original:
            is_lowered = any(step.label == _LOWER_PRECISION.name for step in self.history)
            try:
                found = results(Interpreted(now, self.machine).numeric[signature.name])
            except Error as error:
                print(f"interpreted after {state.label}: FAILS: {error.message}")
                return
            print(f"interpreted after {state.label}: {judged(found, is_lowered)}")
        if not runs_here(self.machine):
            print(f"not compiled: this CPU cannot run {self.machine.name}")
            return
        with compiling() as step:
            generated, _ = pipeline.generate(
                now, state.options_ahead(self.options), step, state.remaining
            )
            step("machine-code")
            program = jit(generated)
        found = results(program.numeric[signature.name])
        print(f"compiled for {self.machine.name}: {judged(found, is_lowered=True)}")

    def _code(self, form: str, file: str) -> None:
        state = self.state
        text = code_text(state.module, state.options_ahead(self.options), form, state.remaining)
        if file:
            self._write(file, text)
        else:
            sys.stdout.write(text)

    def _write(self, file: str, text: str) -> None:
        path = Path(expanduser(file))
        self.source.after = [(x.place, own.file_of(x.source)) for x in self.options.after]
        outputs.refuse_overwriting(self.source, path)
        outputs.write_text(path, text)
        print(f"wrote {file}")

    def do_loops(self, file: str = "") -> None:
        """loops [FILE]: print or save the loop IR that the remaining passes lead to"""
        self._code("loops", file)

    def do_llvm(self, file: str = "") -> None:
        """llvm [FILE]: print or save the LLVM IR"""
        self._code("llvm", file)

    def do_asm(self, file: str = "") -> None:
        """asm [FILE]: print or save the assembly"""
        self._code("asm", file)

    def do_save(self, file: str) -> None:
        """save FILE: write the current IR, with its weights"""
        self._write(file, str(self.state.module))

    def command(self, name: str, rest: str) -> None:
        method = getattr(self, f"do_{name}")
        try:
            reader = shlex.shlex(rest, posix=True)
            reader.whitespace_split, reader.commenters = True, ""
            reader.escape = "" if sys.platform == "win32" else "\\"  # There it separates folders.
            words = list(reader)
            inspect.signature(method).bind(*words)
        except (ValueError, TypeError):
            raise Error(f"usage: {COMMANDS[name].usage}") from None
        before = list(self.history), self.options
        try:
            method(*words)
        except BaseException:
            # Were it to stop between a pass and the user's own after it, that would be left out.
            self.history, self.options = before
            raise


class Help(NamedTuple):
    usage: str
    summary: str
    details: str = ""

    @staticmethod
    def of(method: object) -> Help:
        head, _, details = str(inspect.getdoc(method)).partition("\n\n")
        usage, summary = head.split(": ", 1)
        return Help(usage, summary, details)


COMMANDS = {
    name.removeprefix("do_"): Help.of(method)
    for name, method in vars(Session).items()
    if name.startswith("do_")
}
