"""What a command avoids importing."""

import subprocess
import sys


def test_pyarrow_skips_pandas_until_it_is_asked_for_a_data_frame():
    script = """
import sys
import numpy as np
import pyarrow as pa
from lunar_pilot.pipeline.startup import skip_pandas_import
skip_pandas_import()
table = pa.table({"step": np.arange(3), "prompt": np.array(["a", "b", "c"], dtype=object)})
assert table["prompt"].to_numpy().tolist() == ["a", "b", "c"]
assert "pandas" not in sys.modules
assert table.to_pandas()["step"].sum() == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)
