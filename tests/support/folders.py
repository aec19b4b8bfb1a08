from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CASES_FOLDER = ROOT / "tests/cases"
