"""The ONNX formats: converting, finishing, caching, writing and running their graphs."""
