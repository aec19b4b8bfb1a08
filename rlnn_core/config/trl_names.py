"""The keys of TRL's recipes that rlnn spells or counts in another way."""

RENAMED = {
    "model_name_or_path": "model_name",
    "teacher_model_name_or_path": "teacher_name",
    "model_revision": "revision",
    "dataset_prompt_column": "prompt_column",
    "dataset_text_field": "prompt_column",
    "chat_template_path": "chat_template",
    "num_train_epochs": "num_epochs",
    "save_total_limit": "keep_checkpoints",
    "project": "tracker_project",
    "gradient_checkpointing": "activation_checkpointing",
    "epsilon": "clip_eps",
    "epsilon_high": "clip_eps_high",
    "simpo_gamma": "simpo_margin",
    "num_completions_to_print": "log_samples",
}
_WORKED_OUT = (
    *("dataset_name", "dataset_config", "dataset_train_split", "max_steps", "reward_funcs"),
    *("per_device_train_batch_size", "beta", "loss_type", "scale_rewards", "report_to", "bf16"),
    *("torch_dtype", "use_peft", "lora_r", "lora_alpha", "lora_target_modules", "warmup_steps"),
    *("importance_sampling_level", "max_tool_calling_iterations", "save_strategy", "eval_strategy"),
)
TRL_ONLY = frozenset((*RENAMED, *_WORKED_OUT))
"""Keys that show a file to be TRL's."""
