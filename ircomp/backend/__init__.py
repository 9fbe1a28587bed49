"""From loops and host code to LLVM IR, and from that to a library."""
