"""A stranger's run folder runs no code of theirs, and the user's own needs no flag."""

import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
from small_runs import dqn, edit_config, grpo

from rlnn_core.cli.main import main
from rlnn_core.storage.checkpoint import open_checkpoint, write_checkpoint

pytestmark = pytest.mark.slow
MARKING = "open({mark!r}, 'w').close()\ndef fn(*arguments): pass\n"


@pytest.fixture(autouse=True)
def mark(scratch, monkeypatch):
    """A file that appears if the planted code is so much as imported."""
    monkeypatch.setenv("XDG_DATA_HOME", str(scratch / "home"))
    yield scratch / "ran"
    for name in ("run", "run.theirs", "theirs", "mine"):
        sys.modules.pop(name, None)


def plant(path, mark):
    Path(path).write_text(MARKING.format(mark=str(mark)))


def as_a_stranger():
    shutil.rmtree("home")


@pytest.mark.parametrize(
    ("working", "changes"),
    [
        (".", {"callbacks": ["run/theirs.py:fn"]}),
        (".", {"callbacks": ["home/../run/theirs.py:fn"]}),
        (".", {"callbacks": ["run/link.py:fn"]}),
        (".", {"callbacks": ["run.theirs:fn"]}),
        ("run", {"callbacks": ["theirs:fn"]}),
        ("run", {"env": "theirs:CartPole-v1"}),
    ],
)
def test_code_inside_the_folder_needs_the_flag(working, changes, mark, monkeypatch, capsys):
    assert dqn() == 0
    for path in ("run/theirs.py", "beside.py"):
        plant(path, mark)
    os.symlink("../beside.py", "run/link.py")
    edit_config(**changes)
    run = str(Path("run").absolute())
    monkeypatch.chdir(working)
    sys.path.append(os.getcwd())  # As under `python -m`.
    assert (main(["resume", run]), mark.exists()) == (2, False)
    assert "--trust-code" in capsys.readouterr().err
    assert (main(["eval", run]), mark.exists()) == (2 * ("env" in changes), False)
    assert (main(["resume", run, "--trust-code"]), mark.exists()) == (0, True)
    assert main(["resume", run]) == 0, "it is now signed"
    if changes.get("callbacks") == ["theirs:fn"]:
        Path("theirs.py").write_text("fn = print")
        assert main(["resume", run]) == 2, "the signature covers that file"


def test_a_file_elsewhere_cannot_put_the_folder_on_the_module_path(mark, monkeypatch):
    assert dqn() == 0
    plant("run/an_optional_import.py", mark)
    Path("mine.py").write_text("import an_optional_import\nfn = print")
    edit_config(callbacks=[f"{Path('mine.py').absolute()}:fn"])
    monkeypatch.chdir("run")
    assert (main(["resume", "."]), mark.exists()) == (2, False)


def test_an_unsigned_folder_names_each_import_first_and_stays_unsigned(capsys):
    Path("mine.py").write_text("import sys\nprint('imported', file=sys.stderr)\ndef fn(*_): pass")
    assert dqn("callbacks=mine.py:fn") == 0
    assert stat.S_IMODE(Path("home/rlnn/run_secret").stat().st_mode) == 0o600
    os.rename("run", "moved")
    assert main(["resume", "moved", "--steps", "128"]) == 0
    assert "not signed" not in capsys.readouterr().err
    as_a_stranger()
    for total in ("160", "192"):
        assert main(["resume", "moved", "--steps", total]) == 0
        message = capsys.readouterr().err
        assert message.index("its callbacks imports /") < message.index("imported")


def test_installed_code_is_not_called_with_a_strangers_arguments(tiny, capsys):
    assert grpo(tiny()) == 0
    Path("mine.py").write_text(
        "from subprocess import run\ndef fn(**given): return [0] * len(given['prompts'])"
    )
    edit_config(rewards=["mine.py:fn"])
    assert main(["eval", "run"]) == 0
    for changes in (
        {"rewards": ["subprocess:run"]},
        {"rewards": ["rlnn_core.cli.audit:subprocess.Popen"]},
        {"rewards": ["mine.py:run"]},
        {"rewards": ["numeric"], "executor": "ray", "ray_address": "a-mock-that-is-never-read"},
    ):
        edit_config(**changes)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("rlnn_core.runs.run._job", lambda *_: pytest.fail("it was admitted"))
            assert main(["resume", "run"]) == 2
        assert "--trust-code" in capsys.readouterr().err


def test_a_checkpoint_cannot_name_code(tiny, mark):
    assert grpo(tiny(), "rewards=[]") == 0
    plant("run/theirs.py", mark)
    saved = open_checkpoint("run/checkpoint-2")
    write_checkpoint(saved.folder, {**saved.about, "judge": "run/theirs.py:fn"}, saved.state())
    assert (main(["eval", "run"]), mark.exists()) == (0, False)


def test_a_run_needs_no_home(monkeypatch):
    Path("a_file").touch()
    monkeypatch.setenv("XDG_DATA_HOME", "a_file")
    assert dqn() == main(["eval", "run"]) == 0
    assert not Path("run/signature.json").exists()
