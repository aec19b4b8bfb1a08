"""A TRL recipe as rlnn's settings, with what became of each key that has no exact twin."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from rlnn_core.config.settings import Settings
from rlnn_core.config.sources import merge
from rlnn_core.config.trl_names import RENAMED
from rlnn_core.errors import ConfigError

_ALIKE = (
    *("output_dir", "run_name", "seed", "learning_rate", "lr_scheduler_type", "warmup_ratio"),
    *("weight_decay", "adam_beta1", "adam_beta2", "max_grad_norm", "gradient_accumulation_steps"),
    *("system_prompt", "chat_template", "chat_template_kwargs", "max_prompt_length", "max_length"),
    *("num_generations", "temperature", "top_k", "top_p", "num_iterations", "label_smoothing"),
    *("mask_truncated_completions", "center_rewards_coefficient", "load_in_4bit"),
)
_NEEDLESS = (
    *("attn_implementation", "overwrite_output_dir", "log_level", "logging_first_step", "tf32"),
    *("logging_strategy", "per_device_eval_batch_size", "do_train", "do_eval", "log_completions"),
    *("remove_unused_columns", "dataset_num_proc", "use_liger_kernel", "disable_tqdm"),
    *("disable_dropout", "lora_task_type", "padding_free", "precompute_ref_log_probs"),
    "gradient_checkpointing_kwargs",
)
_ALWAYS_ON = ("assistant_only_loss", "completion_only_loss", "shuffle_dataset")
_LACKING = {
    "vllm": "start vLLM yourself, and give its address as sampler_url",
    "hub": "rlnn uploads nothing; upload the run's model/ yourself",
    "dropout": "rlnn trains without dropout",
    "only_loss": "rlnn trains only on what the assistant writes",
    "shuffle": "rlnn always shuffles",
    "packing": "each row is a sequence of its own, so an update has fewer tokens",
}
_DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 3,
    "lr_scheduler_type": "linear",
    "warmup_ratio": 0.0,
    "max_grad_norm": 1.0,
    "seed": 42,
}
_OF_THE_LOSS = ("label_smoothing", "simpo_gamma")
_SAMPLING = {"max_completion_length": 512, "temperature": 1.0}
_OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    "grpo": {**_SAMPLING, "num_generations": 8},
    "distill": {**_SAMPLING, "learning_rate": 1e-6},
    "reward-model": {"learning_rate": 1e-4},
}
_GRPO_LOSSES: dict[str, dict[str, str]] = {
    "dapo": {},
    "bnpo": {},
    "grpo": {"aggregation": "row_mean"},
    "dr_grpo": {"aggregation": "dr_grpo"},
    "cispo": {"loss": "cispo"},
    "sapo": {"loss": "sapo", "aggregation": "row_mean"},
}
_ADVANTAGES = {"group": "group", "true": "group", "batch": "batch", "none": "mean", "false": "mean"}
_REWARDS = {"accuracy": "math", "accuracy_reward": "math", "format": "format"}
_REWARDS["think_format_reward"] = "trl.rewards:think_format_reward"
_SIGNS = {
    "distill": ("teacher_model_name_or_path",),
    "grpo": ("num_generations", "reward_funcs", "reward_weights", "epsilon", "temperature"),
    "reward-model": ("center_rewards_coefficient",),
    "dpo": ("beta", "label_smoothing", "precompute_ref_log_probs"),
    "sft": ("packing", "assistant_only_loss", "completion_only_loss", "dataset_text_field"),
}
ALGORITHMS = tuple(_SIGNS)


class Converted(NamedTuple):
    settings: dict[str, Any]
    lost: dict[str, str]
    """Each key that could not be carried over, with the reason."""
    needless: list[str]
    """Keys that only concern TRL's own machinery."""


def algorithm_of(recipe: Mapping[str, object]) -> str:
    for name, signs in _SIGNS.items():
        if recipe.keys() & signs:
            return name
    raise ConfigError(f"its keys do not show its trainer; add --algorithm {'|'.join(ALGORITHMS)}")


def converted(recipe: Mapping[str, Any], algorithm: str, base: Settings) -> Converted:
    """TRL's defaults are written out where rlnn's differ. `base` is the algorithm's settings."""
    return _Conversion(recipe, algorithm, base).result()


class _Conversion:
    def __init__(self, recipe: Mapping[str, Any], algorithm: str, base: Settings) -> None:
        given = {str(key): x for key, x in recipe.items() if x is not None}
        self._left = {**_DEFAULTS, **_OWN_DEFAULTS.get(algorithm, {}), **given}
        self._algorithm, self._config = algorithm, base
        self._settings: dict[str, Any] = {}
        self._lost: dict[str, str] = {}
        if recipe.get("max_length", 0) is None:
            self._lost["max_length"] = "rlnn needs a number, and takes 1024 unless set"
        self._known = {x.name for x in fields(base)}

    def result(self) -> Converted:
        if "preset" in self._known:
            self._put("", preset="trl")
        for key in [key for key in self._left if key in RENAMED or key in _ALIKE]:
            if (name := RENAMED.get(key, key)) in self._known and key not in _OF_THE_LOSS:
                self._put(key, **{name: self._left.pop(key)})
        steps = self._data, self._sizes, self._schedule, self._model, self._loss, self._rewards
        for step in (*steps, self._trackers):
            try:
                step()
            except (TypeError, ValueError, AttributeError) as error:
                raise ConfigError(f"one of its values is not of TRL's type: {error}") from None
        needless = [
            key
            for key, x in self._left.items()
            if key in _NEEDLESS or x is (key in _ALWAYS_ON)  # Left as rlnn has it.
        ]
        for key in (key for key in self._left if key not in needless):
            reasons = (why for word, why in _LACKING.items() if word in key)
            self._lost[key] = next(reasons, "rlnn has no such setting")
        return Converted(self._settings, self._lost, needless)

    def _put(self, key: str, **settings: Any) -> None:
        """A value that rlnn refuses is lost, with rlnn's reason."""
        try:
            self._config = merge(self._config, settings)
        except ConfigError as error:
            self._lost[key] = str(error)
            return
        for name, value in settings.items():  # As they were read: YAML takes 1e-5 for text.
            table, _, entry = name.rpartition(".")
            owner = getattr(self._config, table) if table else self._config
            self._settings[name] = getattr(owner, entry, value)

    def _data(self) -> None:
        take = self._left.pop
        parts = [
            take("dataset_name", ""),
            take("dataset_config", ""),
            take("dataset_train_split", ""),
        ]
        if parts[0]:
            self._put(
                "dataset_name",
                data=":".join(parts[:2] if parts[2] == "train" else parts).rstrip(":"),
            )

    def _sizes(self) -> None:
        """TRL's batch counts completions, on one device. rlnn's counts prompts, on all."""
        size, key = (
            int(self._left.pop("per_device_train_batch_size")),
            "per_device_train_batch_size",
        )
        if self._algorithm == "grpo":
            own = vars(self._config)
            prompts = max(1, size * own["gradient_accumulation_steps"] // own["num_generations"])
            self._put(key, batch_size=prompts, gradient_accumulation_steps=1)
        else:
            self._put(key, batch_size=size)
        if "max_new_tokens" in self._known:
            names = {"max_new_tokens", "max_completion_length", "eval_max_new_tokens"} & self._known
            self._put(
                "max_completion_length",
                **dict.fromkeys(sorted(names), self._left.pop("max_completion_length")),
            )
        if "max_turns" in self._known and "max_tool_calling_iterations" in self._left:
            self._put(
                "max_tool_calling_iterations",
                max_turns=self._left.pop("max_tool_calling_iterations") + 1,
            )

    def _schedule(self) -> None:
        """TRL counts these in updates."""
        take, per_update = self._left.pop, vars(self._config)["gradient_accumulation_steps"]
        if (total := int(take("max_steps", -1))) > 0:
            self._settings.pop("num_epochs", None)
            self._put("max_steps", steps=total)
        if (warm := float(take("warmup_steps", 0))) >= 1 and total <= 0:
            self._lost["warmup_steps"] = "without max_steps, give it as a warmup_ratio"
        elif warm:
            self._put("warmup_steps", warmup_ratio=warm if warm < 1 else warm / total)
        for name in ("logging", "save", "eval"):
            strategy, every = take(f"{name}_strategy", "steps"), take(f"{name}_steps", None)
            if strategy == "epoch":
                self._lost[f"{name}_strategy"] = f"rlnn counts steps; set {name}_steps"
            elif strategy in ("no", False):  # YAML reads a bare no as false.
                self._put(f"{name}_strategy", **{f"{name}_steps": 0})
            elif every is not None:
                self._put(f"{name}_steps", **{f"{name}_steps": every * per_update})

    def _model(self) -> None:
        take = self._left.pop
        asked = {str(take("torch_dtype", "")), str(take("dtype", ""))}
        if take("bf16", False) or "bfloat16" in asked:
            self._put("bf16", dtype="bfloat16")
        elif "float16" in asked:
            self._lost["dtype"] = "rlnn has float32 and bfloat16"
        lora = {"lora.rank": take("lora_r", 16), "lora.alpha": take("lora_alpha", 32)}
        targets = take("lora_target_modules", ["q_proj", "v_proj"])
        if take("use_peft", False):
            every = targets in ("all-linear", ["all-linear"])
            self._put("use_peft", **lora, **{} if every else {"lora.targets": targets})

    def _loss(self) -> None:
        take = self._left.pop
        kind = take("loss_type", None)
        kind = kind[0] if isinstance(kind, list) and len(kind) == 1 else kind
        if self._algorithm == "grpo":
            if str(kind or "dapo") in _GRPO_LOSSES:
                self._put("loss_type", **_GRPO_LOSSES[kind or "dapo"])
            else:
                self._lost["loss_type"] = f"rlnn has {', '.join(_GRPO_LOSSES)}"
            for key, name in (("epsilon", "clip_eps"), ("epsilon_high", "clip_eps_high")):
                if kind in ("cispo", "sapo") and self._settings.pop(name, None) is not None:
                    self._lost[key] = f"loss={kind} has the preset's own bound"
            if "max_prompt_length" not in self._settings:
                self._lost["max_prompt_length"] = "TRL sets no limit, and rlnn's is 512 unless set"
            self._put("beta", kl_coeff=take("beta", 0.0))
            scaling = str(take("scale_rewards", "group")).lower()
            self._put("scale_rewards", advantage=_ADVANTAGES.get(scaling, scaling))
            if take("importance_sampling_level", "token") == "sequence":
                self._put("importance_sampling_level", loss="gspo")
            if (share := float(take("top_entropy_quantile", 1))) < 1:
                on = {
                    "entropy_filter.enabled": True,
                    "entropy_filter.top_entropy_quantile": 1 - share,
                }
                self._put("top_entropy_quantile", **on)
            self._put("", quantize_for_rollouts=False)
        elif self._algorithm == "dpo":
            self._put("loss_type", loss=kind or "sigmoid")
            self._put("beta", beta=take("beta", 0.1))
            self._put("label_smoothing", label_smoothing=take("label_smoothing", 0.0))
            if "simpo_gamma" in self._left:
                self._put("simpo_gamma", simpo_margin=take("simpo_gamma"))
        elif self._algorithm == "distill":
            ends = {0.0: "forward_kl", 1.0: "reverse_kl"}
            if (beta := float(take("beta", 1))) in ends:
                self._put("beta", divergence=ends[beta])
            else:
                self._put("beta", divergence="jsd", jsd_beta=beta)
        elif kind not in (None, "nll", "chunked_nll"):
            self._lost["loss_type"] = "rlnn has only the negative log-likelihood"

    def _rewards(self) -> None:
        if self._algorithm != "grpo":
            return
        names, weights = self._left.pop("reward_funcs", []), self._left.pop("reward_weights", None)
        names = [names] if isinstance(names, str) else names
        # A dotted name is a function that TRL imports.
        own = [_REWARDS.get(x, ":".join(x.rsplit(".", 1)) if "." in x else None) for x in names]
        if unknown := [x for x, found in zip(names, own, strict=True) if not found]:
            self._lost["reward_funcs"] = (
                f"rlnn has no {', '.join(unknown)}; add it to rewards as file.py:function"
            )
        if any(own):
            self._put("reward_funcs", rewards=list(filter(None, own)))
        if weights is not None:
            kept = [x for x, found in zip(weights, own or weights, strict=True) if found or not own]
            self._put("reward_weights", reward_weights=kept)

    def _trackers(self) -> None:
        named = self._left.pop("report_to", [])
        named = {named} if isinstance(named, str) else {*named}
        if "tensorboard" in named:
            self._put("report_to", tensorboard=True)
        if trackers := sorted(named & {"wandb", "trackio"}):
            self._put("report_to", trackers=trackers)
        if others := sorted(named - {"tensorboard", "none", *trackers}):
            self._lost["report_to"] = f"rlnn does not report to {', '.join(others)}"
