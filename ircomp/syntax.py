"""Where pickles of commit 3d99c25 look for the function that makes a module of its text."""

from ircomp.frontends.mlir import parse

__all__ = ["parse"]
