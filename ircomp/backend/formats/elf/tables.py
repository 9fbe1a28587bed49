"""The tables by which loaders, unwinders and profilers find their way in a shared library."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from ircomp.backend.formats.elf.layout import DYNAMIC_ENTRY, Layout
from ircomp.backend.formats.elf.machines import RELOCATION
from ircomp.runtime.elf import SYMBOL, Symbol

DT_NULL, DT_NEEDED, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_RELA, DT_RELASZ = 0, 1, 4, 5, 6, 7, 8
DT_RELAENT, DT_STRSZ, DT_SYMENT, DT_FLAGS = 9, 10, 11, 30
DF_BIND_NOW = 8
DW_EH_PE_UDATA4, DW_EH_PE_SDATA4, DW_EH_PE_PCREL, DW_EH_PE_DATAREL = 0x03, 0x0B, 0x10, 0x30

_NEEDED = ("libm.so.6", "libpthread.so.0", "libc.so.6")


def fill_symbols(
    layout: Layout, name: str, local: Sequence[Symbol], public: Sequence[Symbol]
) -> None:
    """A table of symbols, and its strings. The first entry of each is empty."""
    table = layout[name]
    strings = layout[table.link]
    table.info = 1 + len(local)
    table.contents = bytearray(SYMBOL.size)
    strings.contents = bytearray(1)
    for text, info, visibility, section, value, size in (*local, *public):
        address = layout.sections[section].address + value
        name_at = strings.append_string(text)
        table.contents += SYMBOL.pack(name_at, info, visibility, section, address, size)


def fill_dynamic(layout: Layout, symbols: Sequence[Symbol], relocations: bytes) -> None:
    """What the loader reads. The relocations number the symbols from 1."""
    fill_symbols(layout, ".dynsym", [], symbols)
    layout[".hash"].contents = _hash_table([symbol.name for symbol in symbols])
    layout[".rela.dyn"].contents = bytearray(relocations)
    strings = layout[".dynstr"]
    entries = [(DT_NEEDED, strings.append_string(library)) for library in _NEEDED]
    entries += [
        (DT_HASH, layout[".hash"].address),
        (DT_STRTAB, strings.address),
        (DT_STRSZ, strings.size),
        (DT_SYMTAB, layout[".dynsym"].address),
        (DT_SYMENT, SYMBOL.size),
        (DT_RELA, layout[".rela.dyn"].address),
        (DT_RELASZ, len(relocations)),
        (DT_RELAENT, RELOCATION.itemsize),
        (DT_FLAGS, DF_BIND_NOW),
        (DT_NULL, 0),
    ]
    layout[".dynamic"].contents = bytearray().join(DYNAMIC_ENTRY.pack(*entry) for entry in entries)


def _hash_table(names: Sequence[str]) -> bytearray:
    """A bucket holds the number of a symbol, and that symbol's chain entry the next of its kind."""
    count = 1 + len(names)
    buckets, chain = [0] * count, [0] * count
    for number, name in enumerate(names, 1):
        bucket = _system_v_hash(name) % count
        chain[number] = buckets[bucket]
        buckets[bucket] = number
    return bytearray(struct.pack(f"<{2 + 2 * count}I", count, count, *buckets, *chain))


def _system_v_hash(name: str) -> int:
    value = 0
    for byte in name.encode():
        value = (value << 4) + byte
        value = (value ^ ((value >> 24) & 0xF0)) & 0x0FFFFFFF
    return value


def fill_unwind_index(layout: Layout) -> None:
    """The records of ``.eh_frame``, sorted by the addresses of their functions."""
    frames, index = layout[".eh_frame"], layout[".eh_frame_hdr"]
    records_at = frames.address - index.address
    rows = []
    at = 0
    while length := struct.unpack_from("<I", frames.contents, at)[0]:
        # LLVM gives a function's address as a 32-bit distance, 8 bytes into the record.
        common_record, distance = struct.unpack_from("<Ii", frames.contents, at + 4)
        if common_record:  # Otherwise this is a common record, and describes no function.
            rows.append((records_at + at + 8 + distance, records_at + at))
        at += 4 + length
    version = 1
    encodings = (
        DW_EH_PE_PCREL | DW_EH_PE_SDATA4,
        DW_EH_PE_UDATA4,
        DW_EH_PE_DATAREL | DW_EH_PE_SDATA4,
    )
    index.contents = bytearray(struct.pack("<4BiI", version, *encodings, records_at - 4, len(rows)))
    index.contents += b"".join(struct.pack("<ii", *row) for row in sorted(rows))
