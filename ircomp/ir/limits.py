"""Limits on input, far above real use. docs/language.md states them."""

MAX_RANK = 24
MAX_LOOPS = 32
MAX_NESTING = 40
MAX_ELEMENTS = 2**48
MAX_EXPANDED_OPS = 500_000
MAX_SIZE_TERMS = 100_000
