"""Writing a student's graph as an ONNX file or as C source, and verifying the result."""
