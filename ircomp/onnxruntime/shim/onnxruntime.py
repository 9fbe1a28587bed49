"""What ``import onnxruntime`` finds in a new process. It puts ircomp's module in its own place."""

import sys

import ircomp.onnxruntime

if __name__ == "onnxruntime":
    del sys.modules[__name__]
    ircomp.onnxruntime.install()
