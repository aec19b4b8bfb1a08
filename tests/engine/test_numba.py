"""The kernels' cache follows their source, and they need none of numba's internals."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import rlnn_core

DRAW = """
import numpy as np
from rlnn_core.engine.cpu_kernels import choices
print(choices.sample(np.zeros((1, 2), "f"), np.zeros(1, "f")) is not None)
"""


def test_the_cache_serves_until_a_helper_in_another_file_changes(tmp_path):
    source, unwanted = Path(rlnn_core.__file__).parent, shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, tmp_path / "rlnn_core", ignore=unwanted)
    variables = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def is_served():
        command = [sys.executable, "-c", DRAW]
        return subprocess.check_output(command, cwd=tmp_path, env=variables).strip() == b"True"

    def kept():
        return {x: x.stat().st_mtime_ns for x in tmp_path.rglob("*.nbc")}

    assert is_served()
    first = kept()
    assert first and is_served() and kept() == first
    helpers = tmp_path / "rlnn_core/engine/cpu_kernels/elementwise.py"
    helpers.write_text(helpers.read_text().replace("return x - x != 0", "return True"))
    assert not is_served()
