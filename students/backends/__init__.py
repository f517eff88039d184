"""Training and inference on torch and on MLX."""
