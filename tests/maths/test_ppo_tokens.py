import json

import numpy as np
import pytest
from folders import CASES_FOLDER

CASES = json.loads((CASES_FOLDER / "ppo_tokens.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["function"])
def test_recorded_outputs(rl, native, host, case):
    arguments = [native(x) if isinstance(x, list) else x for x in case["args"].values()]
    result = getattr(rl, case["function"])(*arguments)
    tolerance = 1e-7 if rl.ENGINE.name == "torch" else 2e-6
    outputs = result if isinstance(result, tuple) else [result]
    for output, expected in zip(outputs, case["expected"], strict=True):
        np.testing.assert_allclose(host(output).astype(float), expected, rtol=0, atol=tolerance)
