"""MLIR's generic op form, ``"name"(%a) <{…}> ({…}) : (A) -> B``, respelled in the op's own syntax.

A template is words with spaces between them. ``|`` divides it into parts, and a part that starts
with ``?`` is left out if a placeholder in it has nothing to give. The placeholders are:

    %S  operands    tS  their types    rS  result types    =S  operands, each after a dummy name
    $name  an attribute    $name+S  a list of sizes, with operands for its dynamic ones
    @name  a string as a symbol    !name  an enumerator or a flag as a word    &N  a region

``S`` selects: ``1`` one, ``1:`` the rest, ``:`` all, and ``s1`` a segment of the operands.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ircomp.errors import Error
from ircomp.frontends.mlir.cursor import BRACKETS, Cursor, Item, Source
from ircomp.ops.scalar import PREDICATES

_DYNAMIC = str(-(2**63))
_SLICE = "$static_offsets+s{} $static_sizes+s{} $static_strides+s{}"
_TILES = (
    "|? outer_dims_perm = $outer_dims_perm | inner_dims_pos = $inner_dims_pos "
    "inner_tiles = $static_inner_tiles+{} into %1 : t0 -> r:"
)
_TOLERANCES = "|? , atol $atol |? , rtol $rtol |"

#: Patterns of op names, and the template for each. The first that matches is used.
_TEMPLATES = {
    r"builtin.module|util.initializer": "&0",
    r"(func|util).func": "? !sym_visibility | @sym_name ( ) $function_type &0",
    r"util.global": "@sym_name : $type |? = $initial_value",
    r"ml_program.global": "@sym_name |? ( $value ) | : $type",
    r"\w+.global.load(_const)?": "$global : r:",
    r"util.global.address": "$global",
    r"util.global.load.indirect": "%0 -> r:",
    r"util.global.store.indirect": "%0 , %1",
    r"ml_program.global_store": "$global = %0",
    r"util.global.store": "%0 , $global : t0",
    r"util.assume.int": "%0 < > |? , %1 < > |? , %2 < > |? , %3 < > | : t:",
    r"(func|util).call": "$callee ( %: ) : ( t: ) -> ( r: )",
    r"cf.assert": "%0 , $msg",
    r"complex.constant": "$value : r:",
    r".*constant": "$value |? -> ~r:",
    r"ub.poison": ": r:",
    r"check.expect_.*const": f"( %0 , $value {_TOLERANCES} ) : t0",
    r"check.*": f"( %: {_TOLERANCES} ) : t0",
    r"scf.condition": "( %0 ) |? %1: : t1:",
    r"scf.for": "=0 to %1 step %2 iter_args ( =3: ) -> ( r: ) &0",
    r"scf.execute_region": "-> ( r: ) &0",
    r"scf.if": "%0 -> ( r: ) &0 else &1",
    r"scf.while": "( =: ) : ( t: ) -> ( r: ) &0 do &1",
    r".*(yield|return|optimization_barrier)": "? %: : t:",
    r"\w+.index": "$dim : r:",
    r"\w+.pack": "%0 |? padding_value ( %s2 : ts2 ) " + _TILES.format("s3"),
    r"\w+.unpack": "%0 " + _TILES.format("2:"),
    r"arith.cmp[if]": "!predicate , %: : t0",
    r"arith.(ext|trunc|index_cast|\w+to|convertf|scaling).*": "%: : t0 to r:",
    r"(arith|tensor|complex).(bit)?cast": "%0 : t0 to r:",
    r"arith.select|complex.create": "%: : r:",
    r"math.fpowi": "%: : t:",
    r"(arith|math|complex)\..*": "%: : t0",
    r"affine.(apply|min|max)": "$map ( %: )",
    r"affine.delinearize_index": "%0 into $$static_basis+1: : r:",
    r"affine.linearize_index": "[ %s0 ] by $$static_basis+s1 : r:",
    r"tensor.empty": "( %: ) : r:",
    r"tensor.(dim|rank)": "%: : t0",
    r"tensor.extract": "%0 [ %1: ] : t0",
    r"tensor.insert": "%0 into %1 [ %2: ] : t1",
    r"tensor.from_elements": "%: : r:",
    r"tensor.splat": "%0 [ %1: ] : r:",
    r"tensor.generate": "%: &0 : r:",
    r"tensor.reshape": "%0 ( %1 ) : ( t: ) -> r:",
    r"tensor.concat": "dim ( $dim ) %: : ( t: ) -> r:",
    r"tensor.\w+_shape": "%0 $reassociation |? output_shape $static_output_shape+1: | : t0 into r:",
    r"tensor.extract_slice": f"%0 {_SLICE.format(1, 2, 3)} : t0 to r:",
    r"tensor.insert_slice": f"%0 into %1 {_SLICE.format(2, 3, 4)} : t0 into r:",
    r"tensor.pad": "%0 low $static_low+s1 high $static_high+s2 &0 : t0 to r:",
    r"tensor.gather": "%0 [ %1 ] gather_dims ( $gather_dims ) : ( t: ) -> r:",
    r"tensor.scatter": "%0 into %1 [ %2 ] scatter_dims ( $scatter_dims ) : ( t: ) -> r:",
    r"\w+.(un)?set_encoding": "%0 : t0 -> r:",
    r"stream.tensor.sizeof": "$encoding { %: } : r:",
    r"flow.tensor.reshape|.*bitcast": "%0 : t0 -> r: { %s2 }",
    r"flow.tensor.(empty|alloca)": ": r: { %: }",
    r"flow.tensor.splat": "%0 : r: { %1: }",
    r"flow.tensor.load": "%0 [ %s2 ] : t0",
    r"flow.tensor.store": "%0 , %1 [ %s3 ] : t1",
    r"flow.tensor.slice": "%0 [ %s2 for %s3 ] : t0 -> r:",
    r"flow.tensor.update": "%s3 , %0 [ %s2 ] : ts3 -> r:",
    r"flow.tensor.(tie_shape|clone|transfer|barrier)|.*compute_barrier.*": "%0 : t0",
    r"flow.dispatch.region": "-> ( ~s0 ) &0",
    r"hal.tensor.import": "%0 : t0 -> r:",
    r"hal.tensor.export": "%0",
    r"hal.buffer_view.dim": "< %0 : t0 > [ $index ] : r:",
}


#: Properties that only permit shortcuts, or that say again what the operands and types do.
_HARMLESS = {
    *"fastmath overflowFlags isExact nonNeg roundingmode nofold unique disjoint no_inline".split(),
    *"operandSegmentSizes operand_segment_sizes arg_attrs res_attrs tied_operands".split(),
    *"sym_name sym_visibility type is_mutable is_immutable inlining_policy assumptions".split(),
    *"name function_type value consume affinity target source_encoding target_encoding".split(),
}


def _split(items: Sequence[Item]) -> list[list[Item]]:
    parts: list[list[Item]] = [[]]
    for item in items:
        if item.kind == "MARK" and item.text == ",":
            parts.append([])
        else:
            parts[-1].append(item)
    return [part for part in parts if part]


def refuse_meaningful(source: Source, dictionaries: Sequence[Item]) -> None:
    """Any op's dictionary may hold the attributes that its own syntax has keywords for."""
    for name, *value in (entry for group in dictionaries for entry in _split(group.children)):
        if name.text.strip('"') == "unsignedCmp":
            raise Error("unsupported unsigned bounds", source.locate(name))
        if name.text.strip('"') == "roundingmode" and [x.text for x in value[1:2]] != ["0"]:
            raise Error("unsupported rounding mode", source.locate(name))


class _GenericOp:
    def __init__(self, source: Source, item: Item) -> None:
        self.item = item
        self.name = item.text.strip('"')
        c = Cursor(source, item)
        self.operands = _split(c.take("(").children)
        self.dictionaries = list(c.take().children) if c.sees("<") else []
        entries = (entry for group in self.dictionaries for entry in _split(group.children))
        self.properties = {entry[0].text.strip('"') for entry in entries}
        self.regions = _split(c.take().children) if c.sees("(") else []
        self.dictionaries += [c.take()] if c.sees("{") else []
        self.types = _split(c.expect(":").take("(").children)
        c.expect("->")
        self.results = _split(c.take().children if c.sees("(") else c.items[c.position :])
        entries = (entry for group in self.dictionaries for entry in _split(group.children))
        self.attributes = found = {entry[0].text.strip('"'): entry[2:] for entry in entries}
        sizes = found.get("operandSegmentSizes") or found.get("operand_segment_sizes")
        listed = c.nested(self.group("", sizes)).attribute() if sizes else []
        self.segments: Sequence[int] = c.field({"segments": listed}, "segments", [int])

    def token(self, text: str) -> Item:
        kind = {"%": "VALUE", "@": "SYMBOL"}.get(text[0], "WORD" if text[0].isalpha() else "MARK")
        return Item(kind, text, self.item.line, self.item.column)

    def group(self, bracket: str, items: Sequence[Item]) -> Item:
        return Item(bracket, bracket, self.item.line, self.item.column, items)

    def joined(self, parts: Sequence[Sequence[Item]]) -> list[Item]:
        return [item for part in parts for item in (self.token(","), *part)][1:]

    def select(self, parts: list[list[Item]], which: str) -> list[list[Item]]:
        if which[0] == "s":
            number = int(which[1])
            return parts[sum(self.segments[:number]) : sum(self.segments[: number + 1])]
        start, colon, stop = which.partition(":")
        return parts[int(start or 0) : int(stop) if stop else None if colon else int(start) + 1]

    def attribute(self, name: str, dynamic: str) -> list[Item]:
        items = self.attributes.get(name, [])
        if [item.text for item in items] == ["array", "<"]:
            rest = iter(self.select(self.operands, dynamic) if dynamic else [])
            sizes = _split(items[1].children[2:])
            sizes = [next(rest, size) if size[0].text == _DYNAMIC else size for size in sizes]
            return [self.group("[", self.joined(sizes))]
        if name == "function_type":
            return items[1:]
        return items[:1] if name in ("dim", "index") else items

    def keyword(self, name: str) -> list[Item]:
        text = "".join(item.text for item in self.attributes.get(name, [])[:1])
        known = dict(enumerate(PREDICATES.get(self.name, ())))
        text = known.get(int(text[:9]), text) if text.isdecimal() else text.strip('"')
        return [self.token(text)] if text else []

    def shaped_results(self, which: str) -> list[Item]:
        """The result types, each with the operands that give its dynamic extents."""
        rest = iter(self.select(self.operands, which))

        def spelled(items: Sequence[Item]) -> str:
            return "".join(i.text + spelled(i.children[:1]) for i in items[:2])

        counts = [spelled(type).count("?") for type in self.results]
        dims = [self.joined([next(rest, []) for _ in range(count)]) for count in counts]
        return self.joined([[*type, self.group("{", d)] for type, d in zip(self.results, dims)])

    def placeholder(self, word: str) -> list[Item] | None:
        sigil, rest = word[0], word[1:]
        lists = {"%": self.operands, "t": self.types, "r": self.results, "&": self.regions}
        lists["="] = [[self.token("%_"), self.token("="), *value] for value in self.operands]
        if sigil in lists and re.fullmatch(r"s\d|[-\d:]+", rest):
            return self.joined(self.select(lists[sigil], rest))
        if word.startswith("$$"):
            return [replace(item, kind="(") for item in self.placeholder(rest) or []]
        if sigil == "$":
            return self.attribute(*rest.partition("+")[::2])
        if sigil == "@":
            return [self.token(f"@{item.text}") for item in self.attributes.get(rest, [])]
        if word == "~r:":
            return self.joined(self.results) if self.name.endswith("dynamic_constant") else []
        if sigil == "!":
            return self.keyword(rest)
        return self.shaped_results(rest) if sigil == "~" else None

    def filled(self, template: str) -> list[Item]:
        stack: list[list[Item]] = [[]]
        for part in template.split("|"):
            words = part.removeprefix("?").split()
            found = [self.placeholder(word) for word in words]
            if part[0] == "?" and [] in found:
                continue
            for word, items in zip(words, found):
                if word in BRACKETS:
                    stack.append([])
                    stack[-2].append(self.group(word, stack[-1]))
                elif word in BRACKETS.values():
                    stack.pop()
                else:
                    stack[-1] += [self.token(word)] if items is None else items
        return stack[0]

    def structured(self) -> list[Item]:
        """There is an output for each result, and only arg_compare has an operand after them."""
        stop = len(self.operands) - (sum(self.segments[4:]) if "arg_compare" in self.name else 0)
        start = max(stop - len(self.results), 0)
        return self.dictionaries + self.filled(
            f"? ins ( %:{start} : t:{start} ) |? outs ( %{start}:{stop} : t{start}:{stop} ) "
            f"|? index_base ( %{stop}: : t{stop}: ) |? &0 | -> ( r: )"
        )


def respelled(source: Source, item: Item, is_structured: bool) -> Item:
    op = _GenericOp(source, item)
    refuse_meaningful(source, op.dictionaries)
    if is_structured:
        return replace(item, text=op.name, children=op.structured())
    for pattern, template in _TEMPLATES.items():
        if re.fullmatch(pattern, op.name):
            for name in op.properties - _HARMLESS - set(re.findall(r"[$@!](\w+)", template)):
                raise Error(f"unsupported property {name} of {op.name}", source.locate(item))
            return replace(item, text=op.name, children=op.filled(template))
    raise Error(f"unsupported op {op.name} in the generic form", source.locate(item))
