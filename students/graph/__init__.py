"""`nano` and `mlp` as ONNX graphs, built from their weights. CPU inference and every export use the same graph."""
