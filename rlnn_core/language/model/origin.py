"""Where a model comes from: a folder, perhaps with an adapter."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlnn_core.arrays import HostArray
from rlnn_core.errors import ModelError
from rlnn_core.language.model.adapters import SCORE, Adapter, read_adapter
from rlnn_core.language.model.folder import find_model, is_adapter, read_config
from rlnn_core.storage.tensors import as_float32, mapped


@dataclass(frozen=True)
class Origin:
    name: str
    """Of the base model, as another machine or program would ask for it."""
    revision: str | None
    folder: Path
    """The base model's."""
    adapter_folder: Path | None = None

    @classmethod
    def find(cls, name: str, revision: str | None = None, setting: str = "model_name") -> "Origin":
        folder, adapter = find_model(name, revision=revision, setting=setting), None
        if is_adapter(folder):
            adapter, (_, _, base, revision, _) = folder, read_adapter(folder)
            name, setting = str(base), f"the base of the adapter in {adapter}:"
            if Path(name).expanduser().is_dir():
                revision = None
            if is_adapter(folder := find_model(name, revision=revision, setting=setting)):
                raise ModelError(f"{setting} {name!r} is itself an adapter; merge one of them")
        return cls(
            str(folder) if Path(name).expanduser().is_dir() else name, revision, folder, adapter
        )

    @property
    def config(self) -> dict[str, Any]:
        return read_config(self.folder)

    @property
    def tokenizer_folder(self) -> Path:
        own = self.adapter_folder
        return own if own is not None and any(own.glob("tokenizer*")) else self.folder

    def adapter(self) -> Adapter | None:
        return None if self.adapter_folder is None else read_adapter(self.adapter_folder)

    def score(self) -> HostArray | None:
        """The head of a sequence classifier with one label and no bias, [1, features]."""
        if (adapter := self.adapter()) is not None and adapter.score is not None:
            return adapter.score if len(adapter.score) == 1 else None
        for path in self.folder.glob("model*.safetensors"):
            _, stored = mapped(path, ModelError)
            if SCORE in stored and len(stored[SCORE]) == 1 and "score.bias" not in stored:
                return as_float32(stored[SCORE])
        return None
