"""Loading and calling programs. Nothing here needs lark or llvmlite."""
