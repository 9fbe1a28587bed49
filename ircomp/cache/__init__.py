"""Compiled code on disk: ``modules.py`` keeps it by a module, ``libraries.py`` by a source's files.

Each file is written under another name and then renamed, so processes need no lock. An entry is
code, so the folder must be as trusted as a library.
"""
