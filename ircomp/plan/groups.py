"""A block's ops, as they are gathered into dispatches. The rules for that are in ``fusion``.

Every group has one last op, which all its other ops lead to, so it can stand where that op stood.
Ops that are cheap to repeat belong to no group unless they lie between its ops: they are cloned
into each consumer afterwards.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ircomp.analysis.uses import users_in
from ircomp.ir import Block, Op


@dataclass(eq=False)
class Group:
    ops: list[Op]
    contraction: Op | None = None
    #: Why the producers of some of its inputs were left out.
    notes: list[str] = field(default_factory=list)


class Grouping:
    def __init__(self, block: Block) -> None:
        self.ops, self.users = block.ops, users_in(block)
        self.position = {op: n for n, op in enumerate(block.ops)}
        self.group_of: dict[Op, Group] = {}
        #: For each op that will be cloned, the ops that read it through other clones or directly.
        self._readers: dict[Op | None, set[Op | None]] = {}

    def users_of(self, op: Op) -> list[Op | None]:
        """None stands for the block's terminator."""
        return [user for result in op.results for user in self.users[result]]

    def readers_of(self, op: Op) -> set[Op | None]:
        return {reader for user in self.users_of(op) for reader in self._readers.get(user, [user])}

    def clone(self, op: Op) -> None:
        """Leave ``op``, whose users are placed already, to be cloned into each of them."""
        self._readers[op] = self.readers_of(op)

    def sinks(self, op: Op) -> set[Group | None]:
        """The groups that need ``op``'s results. None stands for whatever needs them in memory."""
        return {self.group_of.get(reader) if reader else None for reader in self.readers_of(op)}

    def only_sink(self, op: Op) -> Group | None:
        sinks = self.sinks(op)
        return sinks.pop() if len(sinks) == 1 else None

    def closed(self, ops: Iterable[Op]) -> list[Op]:
        """``ops`` and all that lie on a path between them, in the block's order."""
        found = set(ops)
        last = max(found, key=self.position.__getitem__)
        pending = [op for op in found if op is not last]
        while pending:
            for user in self.users_of(pending.pop()):
                if user and user not in found:
                    found.add(user)
                    pending.append(user)
        return sorted(found, key=self.position.__getitem__)

    def assign(self, group: Group, ops: Iterable[Op]) -> None:
        group.ops = self.closed([*group.ops, *ops])
        self.group_of.update(dict.fromkeys(group.ops, group))

    def groups(self) -> list[Group]:
        return list(dict.fromkeys(self.group_of[op] for op in self.ops if op in self.group_of))
