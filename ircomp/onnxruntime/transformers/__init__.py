"""Of ONNX Runtime's tools for transformers, what applications need to run a model."""
