"""Write model.onnx, a dense layer with a dynamic batch. dense.ir is the same program."""

import onnx

TEXT = """
<ir_version: 8, opset_import: ["" : 17]>
dense (float[batch, 4] x) => (float[batch, 3] y)
<float[4, 3] weights = {1, 0, -1, 2, 1, 0, 0, 1, 2, -1, 3, 1}, float[3] bias = {0.5, -20, 1}>
{
    product = MatMul(x, weights)
    sum = Add(product, bias)
    y = Relu(sum)
}
"""

onnx.save(onnx.parser.parse_model(TEXT), "model.onnx")
