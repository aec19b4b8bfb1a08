"""GRPO on an mlx-lm model, in a loop of your own: `python mlx_lm_loop.py MODEL`."""

import sys

import mlx.core as mx
import mlx_lm
from mlx import nn, optimizers
from mlx_lm.models.cache import make_prompt_cache

import rlnn_mlx as rl

GROUP, NEW_TOKENS = 8, 6


def sample(model, prompts):
    cache, latest, drawn = make_prompt_cache(model), prompts, []
    for _ in range(NEW_TOKENS):
        latest = mx.random.categorical(model(latest, cache=cache)[:, -1])[:, None]
        drawn.append(latest)
    return mx.concatenate(drawn, axis=1)


def loss(model, prompts, completions, advantages, mask):
    logits = model(mx.concatenate([prompts, completions[:, :-1]], axis=1))[:, -NEW_TOKENS:]
    log_probs = rl.token_log_probs(logits, completions, mask)
    return rl.ppo_policy_loss(log_probs, log_probs, advantages, mask, advantages_per="row")


def train(name, prompt="7 times 11 is ", updates=10, learning_rate=1e-5):
    """Rewards the digit 7, and returns each update's mean reward."""
    model, tokenizer = mlx_lm.load(name)
    model.set_dtype(mx.float32)
    optimizer, history = optimizers.Adam(learning_rate, bias_correction=True), []
    prompts = mx.array([tokenizer.encode(prompt)] * GROUP)
    for _ in range(updates):
        completions = sample(model, prompts)
        mask = rl.completion_mask(completions, list(tokenizer.eos_token_ids))
        kept = zip(completions.tolist(), mask.sum(axis=1).tolist(), strict=True)
        rewards = mx.array([tokenizer.decode(ids[:length]).count("7") for ids, length in kept])
        advantages = rl.group_advantages(rewards[None])[0]
        _, gradients = nn.value_and_grad(model, loss)(model, prompts, completions, advantages, mask)
        optimizer.update(model, gradients)
        mx.eval(model.parameters(), optimizer.state)
        history.append(rewards.mean().item())
    return history


if __name__ == "__main__":
    print(train(sys.argv[1]))
