"""ONNX graphs that take any weights: converting, finishing, caching, writing and running them."""
