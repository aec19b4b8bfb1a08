"""What a checkpoint was trained from: its base model, its data, and the rows held out of that."""

import json
import logging
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rlnn_core.errors import ModelError
from rlnn_core.language.data.task import Task
from rlnn_core.language.model.folder import read_json
from rlnn_core.language.model.origin import Origin
from rlnn_core.language.rewards.choice import first_release_choice
from rlnn_core.storage.files import Location, crc32_of

_INCIDENTAL = ("_name_or_path", "transformers_version", "use_cache")
_CHOSEN_FROM = ("math", "numeric", "exact_match")
_log = logging.getLogger("rlnn")


def base_fingerprint(origin: Origin) -> str:
    """Of a model's weights, its `config.json` and any adapter, wherever they lie."""
    folder, adapter = origin.folder, origin.adapter_folder
    files = sorted(folder.glob("model*.safetensors"))
    files += sorted(adapter.glob("adapter*.safetensors")) if adapter else []
    config = {k: x for k, x in read_json(folder / "config.json").items() if k not in _INCIDENTAL}
    try:
        crcs = [crc32_of(path) for path in files]
    except OSError as error:
        raise ModelError(f"cannot read {error.filename}: {error.strerror}") from error
    crcs.append(zlib.crc32(json.dumps(config, sort_keys=True).encode()))
    return "".join(f"{crc:08x}" for crc in crcs)


def changed_base(path: Location, about: Mapping[str, Any], fingerprint: str | None) -> str | None:
    """The message for it, if both are known and they differ."""
    if fingerprint is None or about.get("base") in (None, fingerprint):
        return None
    was = about["config"]["model_name"]
    commit = f", with revision={about['commit']}" if about.get("commit") else ""
    return (
        f"the base model has changed: its weights or config.json are not those that {path} was "
        f"trained from. Set model_name to that model, which was {was}{commit}"
    )


def hub_commit(folder: Path) -> str | None:
    """The hub's cache names each snapshot by its commit."""
    return folder.name if folder.parent.name == "snapshots" else None


def held_out_before(about: Mapping[str, Any], seed: int, fraction: float) -> list[str] | None:
    """The digests of a checkpoint's held-out rows, unless another share is now asked for."""
    config = about.get("config", {})
    same = (config.get("seed"), config.get("eval_fraction")) == (seed, fraction)
    return about.get("held_out") if same else None


def reward_before(about: Mapping[str, Any], task: Task) -> str | None:
    """The reward that a checkpoint was trained for, if another would now be chosen for it."""
    if not about or task.rewards.automatic is None:
        return None
    before = (
        about["judge"] if "judge" in about else first_release_choice(task.train + task.held_out)
    )
    # Only a built-in name, since no signature covers a checkpoint.
    return before if before in _CHOSEN_FROM and before != task.rewards.automatic else None


def report_changed_data(
    path: Location, before: Collection[str] | None, now: Collection[str]
) -> None:
    """`before` and `now` are the digests of the held-out rows, where `before` is known."""
    if before is not None and set(now) <= set(before):
        rest = f"{len(now)} of its {len(before)} held-out rows are still there, and stay held out"
    else:
        rest = "a score may now include rows that it trained on"
    _log.warning("the data or its held-out share has changed since %s was saved; %s", path, rest)
