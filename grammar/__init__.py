"""The Lark grammars, installed as the package ``ircomp.grammar``."""
