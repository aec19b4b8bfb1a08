"""Which run folders may have code run: those that this user signed, as Jupyter does notebooks."""

import hashlib
import hmac
import inspect
import json
import logging
import os
import secrets
from contextlib import suppress
from importlib.machinery import all_suffixes
from pathlib import Path
from tempfile import NamedTemporaryFile

from rlnn_core.config.recipes import is_in_a_recipe
from rlnn_core.config.references import find_function, is_importable
from rlnn_core.config.run import RunConfig
from rlnn_core.errors import RunFolderError
from rlnn_core.runs.code_in_settings import Reference, lies_in, references
from rlnn_core.runs.run_folder import CONFIG, RunFolder
from rlnn_core.storage.files import read_versioned, replace_json

FORMAT_VERSION = 1
SIGNATURE = "signature.json"
_PASS_ARGUMENTS = (
    "chat_template_kwargs",
    "ray_address",
    "sampler_url",
    "sampler_folder",
    "env_kwargs",
    "wrappers",
    "trackers",
    "tools",
    "environment_factory",
)
"""Their values reach other code as they are. A Ray cluster answers with pickles, a server is sent
the prompts and the key, and a stranger's model would choose the arguments of a tool."""
_ONLY_IN_TRAINING = ("callbacks", "ray_address", "sampler_url", "sampler_folder", "trackers")
_GIVEN_TO_REWARDS = {"prompts", "completions", "completion_ids"}
_log = logging.getLogger("rlnn")


def sign(folder: RunFolder) -> None:
    """Without a home to keep the secret in, the folder stays unsigned, and still opens."""
    try:
        secret = _secret(create=True)
    except (OSError, RuntimeError):
        return
    document = {"format_version": FORMAT_VERSION, "hmac_sha256": _signature(folder, secret)}
    replace_json(folder.path / SIGNATURE, document)


def admit(folder: RunFolder, config: RunConfig, *, training: bool) -> bool:
    """Whether the folder is the user's own. If not, refuse what is unsafe, and name each import.

    `config` is the folder's with the user's own changes, which need no trust.
    """
    if _is_signed(folder):
        return True
    _, stored = folder.config()
    unused = () if training else _ONLY_IN_TRAINING
    for name in _PASS_ARGUMENTS:
        value = getattr(stored, name, None)
        is_harmless = name in (*unused, *folder.typed) or is_in_a_recipe(name, value)
        if value and value == getattr(config, name) and not is_harmless:
            raise _refusal(folder, f"{name}={value!r} would be passed to code", name)
    wanted = set(references(config))
    named = [
        x for x in dict.fromkeys(references(stored)) if x in wanted and x.setting not in unused
    ]
    for each in named:
        if _brought(folder, each) or _exposes(folder, each):
            raise _refusal(folder, f"{each.text} would run code that lies inside it", each.setting)
    for each in named:
        _log.warning("%s is not signed as yours, and its %s imports %s", folder.path, *each)
        if each.setting == "rewards" and not _is_a_reward(each):
            reason = f"{each.text} is no reward function, and would be called with the data"
            raise _refusal(folder, reason, each.setting)
        if each.setting == "env" and not _is_an_env(each):
            reason = f"{each.text} is in no file of yours, and would be called"
            raise _refusal(folder, reason, each.setting)
    return False


def _brought(folder: RunFolder, reference: Reference) -> list[Path]:
    return [place for place in reference.places() if lies_in(place, folder.path)]


def _exposes(folder: RunFolder, reference: Reference) -> bool:
    """Loading it puts the working folder on the path, where any later import may find a module."""
    if not reference.is_file and is_importable(reference.source):
        return False
    here, suffixes = Path.cwd(), all_suffixes()
    if lies_in(here, folder.path):
        return any(any(here.rglob(f"*{suffix}")) for suffix in suffixes)
    is_package = any((folder.path / f"__init__{suffix}").exists() for suffix in suffixes)
    return is_package and any(x.resolve() == folder.path.resolve() for x in here.iterdir())


def _is_a_reward(reference: Reference) -> bool:
    """Columns are passed by name, so a stranger's data would give `subprocess:run` its `args`."""
    function = find_function(*reference)
    with suppress(ValueError):
        parameters = inspect.signature(function).parameters
        takes_all = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
        # `subprocess.run` takes **kwargs too, so this one must be written where it is named.
        is_own = inspect.isfunction(function) and reference.is_at(function.__code__.co_filename)
        return bool(_GIVEN_TO_REWARDS & parameters.keys()) or (takes_all and is_own)
    return False


def _is_an_env(reference: Reference) -> bool:
    """An id, or a factory of the user's own. `os:abort` is a function of no arguments too."""
    from rlnn_core.control.envs.making import factory_named

    if (factory := factory_named(reference.text)) is None:
        return True
    is_a_class = isinstance(factory, type) and all(hasattr(factory, x) for x in ("reset", "step"))
    return is_a_class or (
        inspect.isfunction(factory) and reference.is_at(factory.__code__.co_filename)
    )


def _refusal(folder: RunFolder, reason: str, setting: str) -> RunFolderError:
    return RunFolderError(
        f"{folder.path} is not signed as yours, and {reason}. If you trust whoever made it, pass "
        f"--trust-code; or else give your own {setting}=..."
    )


def _is_signed(folder: RunFolder) -> bool:
    try:
        stored = read_versioned(folder.path / SIGNATURE, FORMAT_VERSION, RunFolderError)
        own = _signature(folder, _secret(create=False))
    except (RunFolderError, OSError, RuntimeError):
        return False
    return hmac.compare_digest(own.encode(), ascii(stored.get("hmac_sha256"))[1:-1].encode())


def _signature(folder: RunFolder, secret: bytes) -> str:
    """Of the settings' values, and of any file inside the folder that they would run."""
    files = [x for each in references(folder.config()[1]) for x in _brought(folder, each)]
    code = [hashlib.sha256(x.read_bytes() if x.is_file() else b"").hexdigest() for x in files]
    settings = json.loads((folder.path / CONFIG).read_bytes())
    return hmac.new(
        secret, json.dumps([settings, code], sort_keys=True).encode(), "sha256"
    ).hexdigest()


def _secret(*, create: bool) -> bytes:
    home = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"
    path = Path(home, "rlnn/run_secret")
    if create and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=path.parent) as draft:  # Only its owner can read it.
            draft.write(secrets.token_bytes(32))
            draft.flush()
            with suppress(FileExistsError):  # Of two runs that start together, one's is kept.
                os.link(draft.name, path)
    return path.read_bytes()
