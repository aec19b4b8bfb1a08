"""`rlnn audit`, mostly on a stand-in for rlox whose code each test writes."""

import json
import os
import re
import subprocess
import sys
import venv
from importlib import invalidate_caches
from pathlib import Path

import numpy as np
import pytest
from folders import ROOT

from rlnn_conformance.peers import adapted, adapter, audit
from rlnn_conformance.peers.catalogue import PEERS
from rlnn_conformance.running.violation import Violation
from rlnn_core import ArgumentValueError
from rlnn_core.cli.main import main

GROUPS = "compute_group_advantages"
QUICK = ("--select", GROUPS, "--examples", "2")
SOUND = f"""
import numpy as np

def {GROUPS}(rewards):
    gaps = rewards - rewards[0]
    gaps -= gaps.mean()
    return gaps / (gaps.std() or 1.0)
"""
WRONG_SIGN = SOUND.replace("return gaps", "return -gaps")


def write_peer(folder, source, version):
    (folder / "rlox.py").write_text(source)
    about = folder / f"rlox-{version}.dist-info"
    about.mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: rlox\nVersion: {version}\n")


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source, version=PEERS["rlox"].pinned):
        write_peer(tmp_path, source, version)
        invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    adapter.find.cache_clear()
    with adapter.replaced_modules({"rlox": None}):
        del sys.modules["rlox"]
        yield install
    adapter.find.cache_clear()


@pytest.fixture
def run(capsys):
    def run(*words):
        status = main(["audit", *map(str, words)])
        return status, *capsys.readouterr()

    return run


def test_a_sound_function_passes(install, run, tmp_path):
    install(SOUND + "print('a banner')")
    status, out, err = run("rlox", *QUICK, "--json", tmp_path / "audit.json")
    assert status == 0
    assert f"PASSED  {GROUPS} as group_advantages" in out
    assert "This covers only 1 of" in out
    assert "was written for" not in out
    assert ("a banner" in err, "a banner" in out) == (True, False)
    saved = json.loads((tmp_path / "audit.json").read_text())
    assert (saved["ok"], saved["complete"], saved["version"]) == (True, True, "1.2.0")
    assert saved["outcomes"][0]["report"]["examples"] == 2


def test_a_fault_exits_with_1_and_its_snippet_repeats_it(install, run, tmp_path):
    install(WRONG_SIGN)
    status, out, _ = run("rlox", *QUICK, "-v", "--json", tmp_path / "audit.json")
    assert status == 1
    assert f"failed: {GROUPS}" in out
    assert "Expected:" in out
    results = json.loads((tmp_path / "audit.json").read_text())["outcomes"][0]["report"]["results"]
    with pytest.raises(Violation):
        exec(next(each["snippet"] for each in results if each["status"] == "failed"), {})


def test_strict_counts_warnings(install, run):
    install(SOUND)
    assert run("rlox", *QUICK, "--strict")[0] == 1


def test_another_version_is_audited_with_a_notice(install, run):
    install(SOUND, "9.0")
    status, out, _ = run("rlox", *QUICK)
    assert status == 0
    assert "written for rlox 1.2.0, and this is version 9.0" in out.splitlines()[0]


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("", "did not load"),
        ("raise OSError('no such library')", "no such library"),
        (f"def {GROUPS}(rewards, group_size): ...", "group_size"),
        (f"def {GROUPS}(rewards): raise RuntimeError('needs a GPU')", "needs a GPU"),
    ],
)
def test_what_has_moved_is_neither_a_fault_nor_a_pass(install, run, source, why):
    install(source, "9.0")
    status, out, err = run("rlox", *QUICK)
    assert status == 2
    assert re.search(f"NOT AUDITED {GROUPS} .*{why}", out)
    assert "0 passed, 0 failed, 1 not audited" in out
    assert "nothing of rlox 9.0 could be audited" in err


def test_progress_streams_and_only_the_end_is_ok(install):
    install(SOUND)
    seen, before = [], dict(os.environ)
    result = audit("rlox", select="group_advantages", examples=2, progress=seen.append)
    assert [each.status for each in result.outcomes] == ["passed", "not audited"]
    assert [(len(each.outcomes), each.ok) for each in seen] == [(0, False), (1, False), (2, True)]
    assert os.environ.get("HF_HUB_OFFLINE") == before.get("HF_HUB_OFFLINE")


def test_a_missing_peer_says_what_to_install(run):
    with adapter.replaced_modules({"openrlhf": None}):
        status, _, err = run("OpenRLHF")
    assert status == 2
    assert "pip install --no-deps openrlhf==0.11.2" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tlr"], "did you mean 'trl'"),
        (["rlox", "--select", "compute_gea"], "did you mean 'compute_gae'"),
        (["rlox", "--examples", "0"], "examples"),
        (["rlox", "--json", "no/such/folder.json"], "folder that exists"),
        (["rlox", "--python", "no/such/python"], "neither an interpreter"),
    ],
)
def test_bad_input_exits_with_2(install, run, words, message):
    install(SOUND)
    status, out, err = run(*words)
    assert (status, out) == (2, "")
    assert message in err


def test_adapted_refuses_what_it_cannot_give(install):
    install("")
    with pytest.raises(ArgumentValueError, match="did you mean 'compute_gae'"):
        adapted("rlox", "compute_gea")
    with pytest.raises(ArgumentValueError, match="did not load"):
        adapted("rlox", GROUPS)


@pytest.mark.parametrize("peer", PEERS)
def test_listing_needs_no_peer_and_the_pin_is_the_one_installed(run, peer):
    status, out, _ = run(peer, "--list")
    names = [line.split()[0] for line in out.splitlines()]
    assert status == 0
    assert len(set(names)) == len(names) > 1
    files = ("Makefile", "constraints.txt", "benchmarks/requirements.txt")
    assert PEERS[peer].install.split()[-1] in "".join((ROOT / x).read_text() for x in files)


def test_an_interpreter_that_fails_is_not_a_fault(run, tmp_path):
    venv.create(tmp_path, symlinks=True)  # It has no NumPy.
    status, _, err = run("rlox", "--python", tmp_path)
    assert status == 2
    assert "did not finish the audit" in err


@pytest.mark.slow
def test_another_environment_needs_no_rlnn(tmp_path, monkeypatch, capfd):
    """It has only NumPy and the peer, whose NumPy kernels need no Torch."""
    venv.create(tmp_path, symlinks=True)
    packages = next(tmp_path.glob("lib/*/site-packages"))
    for folder in Path(np.__file__).parent.parent.glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    write_peer(packages, WRONG_SIGN, "1.2.0")
    (packages / "torch.py").touch()
    monkeypatch.delenv("PYTHONPATH", raising=False)
    saved = tmp_path / "audit.json"
    assert main(["audit", "rlox", *QUICK, "--python", str(tmp_path), "--json", str(saved)]) == 1
    assert f"FAILED  {GROUPS}" in capfd.readouterr().out
    assert json.loads(saved.read_text())["complete"]


@pytest.mark.slow
def test_it_finds_the_nan_in_trls_entropy_and_passes_sb3s_gae():
    def command(*words):
        words = [sys.executable, "-m", "rlnn_core.cli", "audit", *words]
        return subprocess.run(words, capture_output=True, text=True)

    entropy = command("trl", "--select", "entropy_from_logits", "-v")
    assert entropy.returncode == 1
    assert re.search(r"-inf.*\n\s*Got:.*nan", entropy.stdout)
    assert command("sb3", "--select", "gae").returncode == 0
