"""`onnx-generate`: a folder that generates text with a key-value cache."""
