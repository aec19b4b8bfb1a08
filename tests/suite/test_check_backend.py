"""The suite's three doors."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from folders import ROOT

import rlnn_mlx
from rlnn_conformance import check_backend
from rlnn_conformance.properties import namespace
from rlnn_conformance.running.backend import checks_of, find
from rlnn_core import RlnnError
from rlnn_core.cli.main import main
from rlnn_core.engine import registry
from rlnn_mlx.engine import MlxEngine


class Leaky(MlxEngine):
    def stop_gradient(self, array):
        return array


LEAKY = Leaky()


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    for name in ("torch", "jax", "mlx"):
        find(name)
    monkeypatch.setattr(registry, "_engines", list(registry._engines))


@pytest.mark.parametrize(
    ("name", "lacking"),
    [
        ("torch", set()),
        ("mlx", set()),
        ("jax", {"float64 as it is set up"}),
        ("numpy", {"value_and_grad", "runtime", "compile", "vmap"}),
    ],
)
def test_what_each_shipped_engine_cannot_take(name, lacking):
    reasons = {check.unavailable() for check in checks_of(find(name))} - {None}
    assert reasons == {f"the engine has no {each}" for each in lacking}


@pytest.mark.slow
def test_jax_keeps_float64_once_it_is_enabled():
    command = [sys.executable, "-m", "rlnn_core.cli", "conform", "jax", "--examples", "1"]
    command += ["--select", "*gae.float64*", "--select", "policy_loss.float64*"]
    result = subprocess.run(
        command, env={**os.environ, "JAX_ENABLE_X64": "1"}, capture_output=True, text=True
    )
    assert "(3 passed; seed 0)" in result.stdout


@pytest.mark.parametrize(
    "backend", ["mlx", "rlnn_mlx", "rlnn_mlx.engine:ENGINE", rlnn_mlx, rlnn_mlx.ENGINE]
)
def test_a_backend_can_be_named_in_many_ways(backend):
    report = check_backend(backend, select="whiten", examples=2)
    assert (report.ok, report.level, report.failures) == (True, "gradients", [])


def test_a_fault_lowers_the_level_and_repeats_with_its_seed():
    first, again = (check_backend(LEAKY, select="td_target", seed=3) for _ in range(2))
    assert (first.ok, first.level) == (False, "arrays")
    assert first == again
    with pytest.raises(AssertionError, match="a gradient flows to rewards"):
        exec(first.failures[0].snippet, {"engine": LEAKY})


def test_a_skip_is_never_a_pass():
    report = check_backend("numpy", select="gradients")
    assert (report.ok, report.level) == (False, None)


def test_expected_failures_need_a_reason_and_are_strict():
    excuses = {"td_target.constants_get_no_gradient": "it cannot stop gradients yet"}
    assert not check_backend("mlx", select="td_target", expected_failures=excuses).ok
    report = check_backend(LEAKY, select="td_target", expected_failures=excuses)
    assert (report.ok, report.level) == (True, "arrays")
    for bad, words in [(dict.fromkeys(excuses, ""), "reason"), ({"td_tagret": "x"}, "matches no")]:
        with pytest.raises(RlnnError, match=words):
            check_backend("mlx", expected_failures=bad)


def test_workers_give_the_same_report():
    options = {"select": "targets", "examples": 2}
    assert check_backend("numpy", workers=2, **options) == check_backend("numpy", **options)


def test_the_command(tmp_path, capsys):
    assert main(["conform", "numpy", "--select", "gae", "--json", str(tmp_path / "r.json")]) == 0
    written = json.loads((tmp_path / "r.json").read_text())
    assert (written["ok"], written["level"], written["format_version"]) == (True, "arrays", 1)
    assert "level reached: arrays" in capsys.readouterr().out
    assert main(["conform", f"{__name__}:LEAKY", "--select", "engine"]) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["torhc"], "did you mean 'torch'"),
        (["json"], "has no ENGINE"),
        (["json:loads"], "is not an Engine"),
        (["broken_backend"], "ZeroDivisionError"),
        (["numpy", "--select", "gea"], "did you mean 'gae'"),
        (["numpy", "--examples", "0"], "examples must be at least 1"),
        (["numpy", "--json", "no/such/r.json"], "folder that exists"),
        (["numpy", "--expected-failures", "broken_backend.py"], "cannot read"),
    ],
)
def test_bad_input_exits_2(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("broken_backend.py").write_text("1 / 0")
    assert main(["conform", *arguments]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.slow
def test_a_fourth_backend_from_wheels_outside_the_checkout(tmp_path):
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, ROOT, ROOT / "examples/autograd_backend"], check=True)
    (tmp_path / "test_mine.py").write_text(
        "import rlnn_conformance as c\n"
        f"assert c.__file__.startswith({str(site)!r})\n"
        "@c.parametrize_with_checks('autograd', select='whiten')\n"
        "def test_it(check): check()\n"
    )

    def run(*command):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        return subprocess.run(
            [sys.executable, *command],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )

    conformed = run(site / "bin/rlnn", "conform", "autograd", "--workers", "1")
    assert "OK; level reached: training" in conformed.stdout, conformed.stdout + conformed.stderr
    assert conformed.returncode == 0
    tested = run("-m", "pytest", "-q", "test_mine.py")
    assert (tested.returncode, " passed" in tested.stdout) == (0, True), tested.stdout


def test_checking_an_engine_leaves_dispatch_as_it_was():
    before = list(registry._engines)
    check_backend(LEAKY, select="td_target.values*")
    assert registry._engines == before
    with pytest.raises(RlnnError, match=r"pass Leaky\(\)"):
        check_backend(Leaky)


def test_an_engine_that_raises_is_reported():
    class Broken(MlxEngine):
        def to_numpy(self, array):
            raise RuntimeError("no copy")

    report = check_backend(Broken(), select="td_target", examples=1)
    assert "no copy" in report.failures[0].message


class Without:
    def __init__(self, xp, name):
        self._xp, self._missing = xp, name

    def __getattr__(self, name):
        if name == self._missing:
            raise AttributeError(name)
        return getattr(self._xp, name)


@pytest.mark.parametrize("select", [["namespace", "reductions"], "whiten"])
def test_a_missing_name_is_one_finding(select):
    engine = MlxEngine()
    engine.xp = Without(engine.xp, "sqrt")
    report = check_backend(engine, select=select, examples=1)
    assert [(each.check, each.message) for each in report.failures] == [
        ("namespace.has_every_name", "xp has no sqrt")
    ]
    assert (report.ok, report.level) == (False, None)


def test_the_namespace_check_knows_every_name_in_use():
    sources = [path.read_text() for path in (ROOT / "rlnn_core").rglob("*.py")]
    used = {name for source in sources for name in re.findall(r"\bxp\.(\w+)", source)}
    assert used - {"bfloat16"} == set(namespace.NAMES)
    listed = (ROOT / "docs/new-backend.md").read_text().partition("`xp` needs\n\n")[2]
    assert re.findall(r"`(\w+)`", listed.partition("\n\n")[0]) == list(namespace.NAMES)


def test_one_broken_member_is_one_finding():
    report = check_backend(LEAKY, select=["stop_gradient*", "targets"], examples=1)
    assert len(report.failures) > 1
    assert [each.result.check for each in report.findings] == ["engine.stop_gradient_stops_it"]


def test_a_killed_run_leaves_its_results_and_claims_no_level(tmp_path):
    path = tmp_path / "r.json"
    path.write_text('{"ok": true, "results": []}')
    command = [sys.executable, "-m", "rlnn_core.cli", "conform", "numpy", "--workers", "1"]
    with subprocess.Popen([*command, "--json", path]) as run:
        while run.poll() is None and len(json.loads(path.read_text())["results"]) < 3:
            time.sleep(0.05)
        run.kill()
    left = json.loads(path.read_text())
    assert (left["ok"], left["level"], left["complete"]) == (False, None, False)
    assert 3 <= len(left["results"]) < left["available"]
