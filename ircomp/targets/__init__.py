"""CPU features, registers and caches, matrix instructions, and layout resolvers."""

from ircomp.targets.target import Choice, Target, host_target, parse_target

__all__ = ["Choice", "Target", "host_target", "parse_target"]
