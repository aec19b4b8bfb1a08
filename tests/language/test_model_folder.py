"""Finding a model, and reading its limits."""

from unittest.mock import MagicMock

import huggingface_hub
import pytest
from huggingface_hub import errors
from tiny_models import grpo

import rlnn_torch
from rlnn_core import ConfigError, ModelError
from rlnn_core.language.model.folder import find_model, longest_sequence


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download := MagicMock())
    return download


def test_the_revision_reaches_the_hub(hub, tiny):
    hub.return_value = tiny()
    grpo(rlnn_torch, "some/model", {"revision": "v2"})
    assert [call.kwargs["revision"] for call in hub.call_args_list] == ["v2"]


def test_a_local_folder_has_no_revision(tiny):
    with pytest.raises(ConfigError, match="is a local folder"):
        find_model(tiny(), revision="v2")


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (errors.GatedRepoError, "is gated.*hf auth login"),
        (errors.RevisionNotFoundError, "has no revision 'v2'"),
        (errors.RepositoryNotFoundError, "is neither a folder"),
    ],
)
def test_the_hubs_reason_is_kept(hub, kind, words):
    hub.side_effect = kind("403 Client Error.\n\nThe reason.", response=MagicMock())
    with pytest.raises(ModelError, match=f"{words}.*The reason"):
        find_model("some/model", revision="v2")


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ({"max_position_embeddings": 90, "sliding_window": 4}, 90),
        ({"text_config": {"max_position_embeddings": 70}}, 70),
        (
            {
                "max_position_embeddings": 900,
                "original_max_position_embeddings": 30,
                "rope_scaling": {"type": "longrope", "long_factor": [2.0]},
            },
            30,
        ),
    ],
)
def test_positions_limit_a_sequence_and_windows_do_not(config, limit):
    assert longest_sequence(config) == limit
