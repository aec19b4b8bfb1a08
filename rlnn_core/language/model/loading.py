"""Loading a pretrained model for training, alike on every backend."""

import logging
import math
from dataclasses import replace

import numpy as np

from rlnn_core.arrays import Array
from rlnn_core.config.language import LanguageConfig, LoRAConfig
from rlnn_core.errors import ConfigError, ModelError, RlnnError, is_out_of_memory
from rlnn_core.language.model.adapters import Adapter
from rlnn_core.language.model.folder import is_quantized
from rlnn_core.language.model.logit_transform import LogitTransform
from rlnn_core.language.model.origin import Origin
from rlnn_core.language.model.packing import Packed, completion_hidden, pack
from rlnn_core.language.protocols import HasPlainLogits, LoadOptions, PlainModel
from rlnn_core.runtime.contract import Module, Runtime
from rlnn_core.runtime.large import Sharded

RANK_IF_QUANTIZED = 8
_ROUTERS = ("gate", "router", "shared_expert_gate")
_log = logging.getLogger("rlnn")


def load_model(runtime: Runtime, origin: Origin, config: LanguageConfig) -> Module:
    """An adapter is the start of those that train."""
    lora = lora_for(origin, config)
    if lora.rank and not config.lora.rank and origin.adapter_folder is None:
        _log.warning("quantised weights cannot train, so LoRA is on, with lora.rank=%d", lora.rank)
    if lora.rank == 0 and lora != LoRAConfig():
        _log.warning("lora.rank is 0, so the rest of lora is ignored and every weight trains")
    options = LoadOptions(lora, is_narrow(runtime, config), four_bit=config.load_in_4bit)
    model = _loaded(runtime, origin, options, config.seed)
    if config.load_in_4bit and not getattr(model, "is_four_bit", False):
        raise ConfigError(f"load_in_4bit finds no layer to quantise on {runtime.engine.name}")
    return model


def lora_for(origin: Origin, config: LanguageConfig) -> LoRAConfig:
    asked = config.lora
    if (adapter := origin.adapter()) is not None:
        return _continued(adapter.lora, asked, origin)
    needs_some = asked.rank == 0 and (config.load_in_4bit or is_quantized(origin.config))
    return replace(asked, rank=RANK_IF_QUANTIZED) if needs_some else asked


def load_frozen(
    runtime: Runtime, origin: Origin, config: LanguageConfig, *, headless: bool = False
) -> Module:
    """A teacher, or the trunk of a reward model."""
    lora = LoRAConfig() if (adapter := origin.adapter()) is None else adapter.lora
    options = LoadOptions(lora, is_narrow(runtime, config), headless, teacher=not headless)
    return _loaded(runtime, origin, options, 0)


def prepare_plain(runtime: Runtime, plain: PlainModel, config: LanguageConfig) -> Module:
    """A library's model, checked as a loaded one is."""
    runtime = _before_sharding(runtime)
    model = runtime.adopt(plain.model, "model")
    _require_plain_results(runtime, model, loosely=getattr(model, "is_narrow", False))
    if config.lora.rank and plain.lora_scale is None:
        _start_adapters(runtime, model, config.seed, None)
    return model


def is_narrow(runtime: Runtime, config: LanguageConfig) -> bool:
    on_cpu = runtime.device.startswith("cpu")
    return config.dtype == "bfloat16" or (config.dtype == "auto" and not on_cpu)


def _before_sharding(runtime: Runtime) -> Runtime:
    """No one device need have room for the whole model."""
    return runtime.engine.runtime("cpu") if isinstance(runtime, Sharded) else runtime


def _continued(own: LoRAConfig, asked: LoRAConfig, origin: Origin) -> LoRAConfig:
    usual = LoRAConfig()
    for name in ("rank", "alpha", "targets"):
        has, wanted = getattr(own, name), getattr(asked, name)
        same = set(has) == set(wanted) if name == "targets" else math.isclose(has, wanted)
        if not same and wanted != getattr(usual, name):
            raise ConfigError(
                f"lora.{name} is {wanted}, but the adapter in {origin.adapter_folder} goes on "
                f"training, and has {has}; drop that setting, or start from a merged model"
            )
    return own


def _loaded(runtime: Runtime, origin: Origin, options: LoadOptions, seed: int) -> Module:
    folder, runtime = origin.folder, _before_sharding(runtime)
    try:
        model = runtime.engine.language_model(folder, options, runtime.device)
        model = runtime.adopt(model, "model")
        if isinstance(model, HasPlainLogits) and not options.headless:
            _require_plain_results(runtime, model, loosely=options.bfloat16)
    except RlnnError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ModelError(
            f"{runtime.engine.name} cannot use the model in {folder}: {error!r}"
        ) from error
    if options.lora.rank:
        _start_adapters(runtime, model, seed, origin.adapter())
    return model


def resolve_targets(targets: tuple[str, ...], layers: set[str]) -> tuple[str, ...]:
    """The layers to adapt. `layers` are the last parts of the names of a model's linear layers.

    The default names Llama's. In a family with other layers it means all of them but the routers.
    """
    has_all = set(targets) <= layers
    recurrent = any(name.startswith("in_proj") for name in layers)
    if tuple(targets) == LoRAConfig().targets and (recurrent or not has_all):
        targets, has_all = tuple(sorted(layers.difference(_ROUTERS))), True
    if not (targets and has_all):
        raise ConfigError(
            f"lora.targets is {list(targets)}, but this model's layers are {sorted(layers)}"
        )
    return targets


def _start_adapters(runtime: Runtime, model: Module, seed: int, given: Adapter | None) -> None:
    """A is drawn by NumPy and B is 0, so that every backend starts from the same adapters."""
    rng, start = np.random.default_rng([seed, 2]), {}
    for name, weight in sorted(model.to_stored(runtime.weights(model, trained=True)).items()):
        bound = 1 / math.sqrt(weight.shape[1]) if name.endswith("lora_A") else 0.0
        start[name] = rng.uniform(-bound, bound, weight.shape).astype(np.float32)
    start |= {} if given is None else given.placed(start)
    runtime.set_weights(model, model.from_stored(start))


def _require_plain_results(runtime: Runtime, model: Module, *, loosely: bool) -> None:
    """A library has hundreds of architectures, and some keep other state or misread padding."""
    prompts, completions = [(3, 4), (5, 6, 7, 8) * 3], [[9, 10, 11], [12, 13, 14]]
    transform = LogitTransform.of(model)

    def both(model: Module, packed: Packed, whole: Array) -> tuple[Array, Array]:
        weight, bias = model.head()
        hidden = completion_hidden(runtime.engine, model, packed)[0]
        ours = runtime.engine.xp.astype(hidden, weight.dtype) @ weight.T
        ours = transform.apply(runtime.engine.xp, ours if bias is None else ours + bias)
        return ours, model.plain_logits(whole)[0, 1:4]

    inputs = pack(prompts, completions), np.array([[*prompts[0], *completions[0]]], np.int32)
    ours, plain = map(runtime.engine.to_numpy, runtime.stage(both, model, compiled=False)(*inputs))
    if not np.linalg.norm(ours - plain) <= (0.2 if loosely else 0.01) * np.linalg.norm(plain):
        raise ModelError(
            "this architecture's logits are not a linear layer on attention over a KV cache, or "
            "are not finite; wrap it in a LanguageModel of your own"
        )
