"""The MLX backend: laya-mlx and mlx-lm, with no torch."""

import os

# On M5 and later, MLX otherwise computes float32 products in TF32, and near ties differ from torch's.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
