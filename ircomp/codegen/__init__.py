"""From dispatches to loops, to vectors, to LLVM IR, to a library."""
