"""The loop IR, and the way from a dispatch to it. Nothing here knows LLVM."""
