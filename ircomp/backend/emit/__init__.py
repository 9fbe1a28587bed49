"""LLVM functions for kernels, for matrix tiles and for the host code that calls them."""
