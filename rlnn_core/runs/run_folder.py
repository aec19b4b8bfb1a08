"""The folder that a run writes, and that no other run may."""

import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from rlnn_core.config.run import RunConfig
from rlnn_core.config.sources import merge
from rlnn_core.errors import ConfigError, RunFolderError
from rlnn_core.runs.algorithms import ALGORITHMS
from rlnn_core.storage.checkpoint import MANIFEST, open_checkpoint
from rlnn_core.storage.files import as_json, read_versioned, replace_json, writing

FORMAT_VERSION = 1
CONFIG, LOG, SUMMARY = "config.resolved.json", "training_log.jsonl", "summary.json"
BEST = "best"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_log = logging.getLogger("rlnn")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._held: int | None = None
        """While it is locked, the folder's descriptor."""
        self.typed: Collection[str] = ()
        """The settings that the user gave whole in this command, and that so need no trust."""

    @property
    def path(self) -> Path:
        """Where the folder is now. If a live one is renamed, another run may take its old name."""
        if self._held is not None and not _is_at(self._held, self._path):
            found = _path_of(self._held)
            if found is None or not _is_at(self._held, found):
                raise RunFolderError(f"{self._path} was deleted or replaced while it was training")
            _log.warning("%s is now %s, and the run goes on there", self._path, found)
            self._path = found
        return self._path

    @classmethod
    def create(cls, out: Path | None, name: str, config: Mapping[str, object]) -> "RunFolder":
        """Claim `out`, which must be new or empty, or else a fresh folder under `runs/`."""
        if out is not None:
            require_unused(out)
            if not _claim(out, config):
                raise _in_use(out)
            return cls(out)
        stem = re.sub(r"[^\w.-]+", "_", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        paths = (Path("runs", stem if n == 1 else f"{stem}-{n}") for n in count(1))
        return cls(next(path for path in paths if not path.exists() and _claim(path, config)))

    def config(self) -> tuple[str, RunConfig]:
        """The algorithm's name, and its settings."""
        path = self.path / CONFIG
        if not path.is_file():
            inside = (self.path / MANIFEST).exists()
            hint = "; this is a checkpoint, so name the run folder around it" if inside else ""
            raise RunFolderError(f"{self.path} is not a run folder: it has no {CONFIG}{hint}")
        stored = read_versioned(path, FORMAT_VERSION, RunFolderError)
        del stored["format_version"]
        algorithm = str(stored.pop("algorithm", None))
        if algorithm not in ALGORITHMS:
            raise RunFolderError(f"{path} is of an algorithm that this rlnn lacks: {algorithm}")
        try:
            return algorithm, merge(ALGORITHMS[algorithm].config(), stored, nulls=True)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from error

    def save(self, name: str, document: Mapping[str, object]) -> None:
        replace_json(self.path / name, _versioned(document))

    def checkpoints(self) -> list[Path]:
        """The finished ones, oldest first."""
        return [path for path in self._checkpoint_folders() if (path / MANIFEST).exists()]

    def checkpoint_path(self, number: int) -> Path:
        return self.path / f"checkpoint-{number}"

    def prune(self, keep: int) -> None:
        """Remove all but the latest checkpoints, and whatever a cut-off save left."""
        kept = self.checkpoints()[-keep:]
        for path in self._checkpoint_folders():
            if path not in kept and not path.is_symlink():  # A link is someone's archive.
                with suppress(OSError):
                    (path / MANIFEST).unlink(missing_ok=True)  # First, so that no half is trusted.
                    shutil.rmtree(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps a second run out. The system lets go when this process ends, however it ends."""
        if sys.platform == "win32":
            yield
            return
        import fcntl

        with writing(self.path):
            lock = (self.path / ".lock").open("ab")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RunFolderError(f"another process is training in {self.path}") from None
            except OSError:
                pass  # Some network file systems have no locks.
            self._held = os.open(self._path, os.O_RDONLY)
            try:
                yield
            finally:
                os.close(self._held)
                self._held = None

    def _checkpoint_folders(self) -> list[Path]:
        matches = {path: _CHECKPOINT.fullmatch(path.name) for path in self.path.iterdir()}
        numbered = [(int(found[1]), path) for path, found in matches.items() if found]
        return [path for _, path in sorted(numbered) if path.is_dir()]


class LoneCheckpoint(RunFolder):
    """A checkpoint with no run around it, as `save` writes. Its settings are its own."""

    def config(self) -> tuple[str, RunConfig]:
        about = open_checkpoint(self.path).about
        if (algorithm := str(about.get("algorithm"))) not in ALGORITHMS:
            raise RunFolderError(
                f"{self.path} is of an algorithm that this rlnn lacks: {algorithm}"
            )
        if about.get("own"):
            raise RunFolderError(
                f"{self.path} was made with your own {about['own'][0]}, so load it from Python, "
                "with from_checkpoint"
            )
        own = {name: about[name] for name in ("env", "seed") if name in about}
        stored = {**about.get("config", {}), **own, "backend": about.get("backend")}
        return algorithm, merge(ALGORITHMS[algorithm].config(), stored, nulls=True)


def run_or_checkpoint(path: Path) -> tuple[RunFolder, Path | None]:
    """The run that `path` is or lies in, and the checkpoint if it is one."""
    if not (path / MANIFEST).is_file():
        return RunFolder(path), None
    around = Path(os.path.normpath(path / ".."))
    is_the_runs = path.absolute().name == BEST or _CHECKPOINT.fullmatch(path.absolute().name)
    return RunFolder(around) if is_the_runs and (around / CONFIG).is_file() else LoneCheckpoint(
        path
    ), path


def require_unused(path: Path) -> None:
    with writing(path):
        used = path.exists() and (not path.is_dir() or any(path.iterdir()))
    if used:
        raise _in_use(path)


def _claim(path: Path, config: Mapping[str, object]) -> bool:
    """Creating the config is exclusive, so of two runs that start together only one gets in."""
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        try:
            with (path / CONFIG).open("xb") as file:
                file.write(as_json(_versioned(config)))
        except FileExistsError:
            return False
        except OSError:  # Half a config would make the folder neither unused nor a run.
            (path / CONFIG).unlink(missing_ok=True)
            raise
    return True


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def _path_of(descriptor: int) -> Path | None:
    with suppress(OSError):
        if sys.platform == "darwin":
            import fcntl

            name = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))
            return Path(os.fsdecode(name.partition(b"\0")[0]))
        return Path(f"/proc/self/fd/{descriptor}").readlink()
    return None


def _versioned(content: Mapping[str, object]) -> dict[str, object]:
    return {"format_version": FORMAT_VERSION, **content}


def _in_use(path: Path) -> RunFolderError:
    return RunFolderError(
        f"{path} already exists and is not an empty folder; choose another --out, or go on with "
        f"rlnn resume {path}"
    )
