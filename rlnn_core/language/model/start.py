"""The model and the tokenizer that a learner starts from, and writing out what it becomes."""

import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from rlnn_core.arrays import HostArray
from rlnn_core.config.language import LanguageConfig
from rlnn_core.errors import ArgumentTypeError, ArgumentValueError
from rlnn_core.language.model.adapters import Adapter, write_adapter
from rlnn_core.language.model.folder import (
    GENERATION_CONFIG,
    longest_sequence,
    read_json,
    stop_ids_in,
)
from rlnn_core.language.model.loading import lora_for, prepare_plain
from rlnn_core.language.model.origin import Origin
from rlnn_core.language.model.stored_names import SCORE_HEAD
from rlnn_core.language.model.tokenizer import HubTokenizer, load_tokenizer
from rlnn_core.language.model.weight_files import writing_weights
from rlnn_core.language.protocols import LanguageModel, Tokenizer
from rlnn_core.language.provenance import base_fingerprint
from rlnn_core.runtime.contract import Module, Runtime, as_on_rank_zero


class Start:
    """From the settings, or from the user's own objects. No weights are loaded here."""

    def __init__(
        self,
        runtime: Runtime,
        config: LanguageConfig,
        model: Module | None,
        tokenizer: object,
        learns_template: bool,
    ) -> None:
        name, self._scale = config.model_name, config.lora.alpha / max(config.lora.rank, 1)
        is_named = model is None or name != LanguageConfig.model_name
        self.has_adapters = False
        if model is not None and config.load_in_4bit:
            raise ArgumentValueError("load_in_4bit cannot reach your own model; set model_name")
        self._ranks, plain = runtime.ranks, None
        if model is not None and not isinstance(model, LanguageModel):
            plain = runtime.engine.plain_language_model(model, config.lora)
        if plain is not None:
            model, self._scale = (
                prepare_plain(runtime, plain, config),
                plain.lora_scale or self._scale,
            )
            self.has_adapters = bool(plain.lora_scale or config.lora.rank)
            if plain.name and not is_named:
                name, is_named = plain.name, True
        if tokenizer is None and not is_named:
            raise ArgumentValueError("with your own model, pass tokenizer= or set model_name")
        self.model = None if model is None else as_on_rank_zero(runtime, model)
        """The user's own."""
        self._name = name if is_named else None
        self.origin = None
        if model is None or tokenizer is None or (plain is not None and Path(name).is_dir()):
            self.origin = Origin.find(name, config.revision)
        self._odd_setting = None if plain is None else plain.odd_setting
        stop_ids = [] if plain is None else list(plain.stop_ids)
        self.tokenizer = _tokenizer(tokenizer, self.origin, config, stop_ids, learns_template)
        self.fingerprint: str | None = None
        self.longest_row: int | None = None
        if self.origin is not None and model is None:
            self.fingerprint = base_fingerprint(self.origin)
            self.longest_row = longest_sequence(self.origin.config)
            lora = lora_for(self.origin, config)
            self.has_adapters, self._scale = bool(lora.rank), lora.alpha / max(lora.rank, 1)

    def write_adapter(self, weights: Mapping[str, HostArray], folder: Path, library: str) -> None:
        if self._odd_setting:
            raise ArgumentValueError(
                f"model's adapters have {self._odd_setting}; save them with its own save_pretrained"
            )
        own = {name: x for name, x in weights.items() if name != SCORE_HEAD}
        if others := [name for name in own if not name.endswith((".lora_A", ".lora_B"))]:
            raise ArgumentValueError(
                f"{others[0]} trains, and is no adapter; export the whole model, or set lora.rank"
            )
        origin = self.origin
        base, revision = (self._name, None) if origin is None else (origin.name, origin.revision)
        adapter = Adapter(own, self._scale, base, revision, weights.get(SCORE_HEAD))
        write_adapter(adapter, folder, library)

    def export(self, folder: Path, write_weights: Callable[[Path], None]) -> None:
        """The folder appears whole or not at all. Every rank calls `write_weights`."""
        ranks, partial = self._ranks, folder.with_name(f".{folder.name}.partial")

        def begin() -> None:
            if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
                raise ArgumentValueError(
                    f"{folder} already exists; export to a new or empty folder"
                )
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)

        def finish() -> None:
            if isinstance(self.tokenizer, HubTokenizer):
                self.tokenizer.save(partial)
            self._write_generation_config(partial / GENERATION_CONFIG)
            partial.replace(folder)

        ranks.first(writing_weights(folder)(begin))
        try:
            ranks.each(writing_weights(folder)(lambda: write_weights(partial)))
            ranks.first(writing_weights(folder)(finish))
        finally:
            if ranks.rank == 0:
                shutil.rmtree(partial, ignore_errors=True)

    def _write_generation_config(self, path: Path) -> None:
        """The base's, with any token that the model has since learnt to stop at."""
        if self.origin is not None and (self.origin.folder / GENERATION_CONFIG).exists():
            shutil.copyfile(self.origin.folder / GENERATION_CONFIG, path)
        if {*self.tokenizer.stop_ids} - {*stop_ids_in(path.parent)}:
            own = read_json(path) if path.exists() else {}
            stops = sorted({*self.tokenizer.stop_ids, *stop_ids_in(path.parent)})
            path.write_text(json.dumps({**own, "eos_token_id": stops}, indent=2))


def _tokenizer(
    given: object,
    origin: Origin | None,
    config: LanguageConfig,
    stop_ids: list[int],
    learns_template: bool,
) -> Tokenizer:
    if isinstance(given, Tokenizer):
        if config.chat_template is not None:
            raise ArgumentValueError("chat_template cannot reach your own tokenizer; drop one")
        return given
    if given is not None and not hasattr(given, "apply_chat_template"):
        raise ArgumentTypeError(
            "tokenizer must be a Hugging Face one, or have stop_ids, encode and decode"
        )
    if given is None and origin is not None and origin.tokenizer_folder != origin.folder:
        given = load_tokenizer(origin.tokenizer_folder)
    if origin is not None and origin.adapter_folder is not None:
        stop_ids += stop_ids_in(origin.adapter_folder)
    folder = None if origin is None else origin.folder
    return HubTokenizer(folder, config, given, stop_ids=stop_ids, learns_template=learns_template)
