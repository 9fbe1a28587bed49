"""CPU features, registers and caches, and matrix instructions."""

from ircomp.targets.options import Options
from ircomp.targets.target import Choice, Target, host_target, parse_target

__all__ = ["Choice", "Options", "Target", "host_target", "parse_target"]
