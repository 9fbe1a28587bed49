"""Windows: COFF objects, linking a DLL, and mapping linked code into this process."""
