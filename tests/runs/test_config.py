import pytest

from rlnn_core import ConfigError, PPOConfig
from rlnn_core.config.sources import apply_overrides, merge_file


@pytest.mark.parametrize(
    ("entry", "value"),
    [
        ("epochs = 1e1", 10),
        ("gamma=.5", 0.5),
        ("gamma=1", 1.0),
        ("hidden=[8, 4]", (8, 4)),
        ("hidden=8", (8,)),
        ("whiten_advantages=OFF", False),
        ("value_clip_eps=none", None),
        ("activation=relu", "relu"),
    ],
)
def test_overrides_are_read_as_the_settings_type(entry, value):
    config = apply_overrides(PPOConfig(value_clip_eps=1), [entry])
    got = getattr(config, entry.partition("=")[0].strip())
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("gama=0.5", "did you mean 'gamma'"),
        ("gamma", "key=value"),
        ("gamma=1.5", r"gamma must be in \[0, 1\]"),
        ("gamma=nan", "gamma"),
        ("epochs=2.5", "epochs"),
        ("epochs=", "epochs"),
        ("hidden=8,0", "hidden must be at least 1"),
        ("activation=gelu", "activation"),
    ],
)
def test_bad_overrides(entry, words):
    with pytest.raises(ConfigError, match=words):
        apply_overrides(PPOConfig(), [entry])


@pytest.mark.parametrize("bad", [{"epochs": 2.0}, {"epochs": True}, {"hidden": 3}, {"lam": "1"}])
def test_construction_checks_types(bad):
    with pytest.raises(ConfigError, match=next(iter(bad))):
        PPOConfig(**bad)


def test_a_file_as_windows_saves_it(tmp_path):
    (tmp_path / "a.toml").write_bytes("\ufeff# γ\r\ngamma = 0.5\r\nhidden = [3]\r\n".encode())
    assert merge_file(PPOConfig(), tmp_path / "a.toml") == PPOConfig(gamma=0.5, hidden=(3,))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot read"),
        (b"epochs = 1\ngamma 2", "line 2"),
        (b"epochs = true", "epochs"),
        (b"[ppo]\nepochs = 1", "unknown setting 'ppo.epochs'"),
        ("epochs = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, words):
    if content is not None:
        (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=words) as caught:
        merge_file(PPOConfig(), tmp_path / "a.toml")
    assert str(tmp_path / "a.toml") in str(caught.value)
