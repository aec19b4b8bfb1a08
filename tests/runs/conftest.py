import pytest


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """A working folder of its own, with a module path that is put back afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "unused")
    return tmp_path
