"""An application for ONNX Runtime. It knows nothing of ircomp, and runs on it with

python examples/make_onnx.py && python -m ircomp.onnxruntime examples/onnxruntime_app.py
"""

import onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
print(session.run(None, {"x": [[1, 2, 3, 4]]})[0].tolist())
