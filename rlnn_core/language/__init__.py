"""Training language models: GRPO, PPO on tokens, and graphs of your own."""
