"""ELF: linking a shared library, and mapping linked code into this process."""
