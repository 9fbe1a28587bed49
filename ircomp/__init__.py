"""ircomp compiles linalg MLIR text to fast CPU code.

The names exported here, ``ircomp.testing``, the command and the C interface are public and stable.
"""

from __future__ import annotations

from ircomp.errors import Error
from ircomp.interp import Interpreted as interpret
from ircomp.syntax import parse, read

__all__ = ["Error", "interpret", "parse", "read"]
