"""Writing LLVM IR for values and scalar ops, and handing it to LLVM."""
