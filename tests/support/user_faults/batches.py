"""Seeded float32 batches like those of real training, as keyword arguments."""

import torch


class Draws:
    def __init__(self, seed=0):
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator)

    def padded(self, rows, length):
        """A mask of right-padded answers, which fill between a quarter and all of a row."""
        return torch.arange(length) < self.integers(length // 4, length + 1, rows, 1)

    def log_probs(self, *shape):
        """Of sampled tokens: most are likely, and a few are not."""
        return -0.5 * self.uniform(*shape).clamp(min=1e-9).log().square()


def only(batch, *names):
    return {name: batch[name] for name in names}


def without(batch, *names):
    return {name: x for name, x in batch.items() if name not in names}


def rollout(envs, steps, *, ends=0.005, time_limit=None, reward_scale=1.0, seed=0):
    draws = Draws(seed)
    values = reward_scale * (5 + draws.normal(envs, steps + 1))
    batch = {
        "rewards": reward_scale * (0.5 + draws.normal(envs, steps)),
        "values": values[:, :-1].clone(),
        "next_values": values[:, 1:].clone(),
        "terminated": draws.uniform(envs, steps) < ends,
    }
    if time_limit:
        clock = torch.arange(steps) + draws.integers(0, time_limit, envs, 1)
        batch["truncated"] = clock % time_limit == 0
    return batch


def off_policy_rollout(drift):
    log_ratios = drift * Draws(1).normal(32, 80) - drift**2 / 2
    return rollout(32, 80) | {"log_ratios": log_ratios}


def answers(rows, length, *, tool_output=0):
    """A reward of 0 or 1 on each last token. `tool_output` tokens inside each answer are masked."""
    draws = Draws()
    mask = draws.padded(rows, length)
    rewards = torch.zeros(rows, length)
    rewards[torch.arange(rows), mask.sum(-1) - 1] = (draws.uniform(rows) < 0.6).float()
    mask[:, length // 8 : length // 8 + tool_output] = False
    values = 0.5 + 0.1 * draws.normal(rows, length)
    return {"token_rewards": rewards, "values": values, "mask": mask}


def token_losses(rows, length, *, filtered=0.0):
    """A share `filtered` of the rows is masked whole, as overlong answers are."""
    draws = Draws()
    mask = draws.padded(rows, length) & (draws.uniform(rows, 1) >= filtered)
    return {"x": 2 * draws.uniform(rows, 1) * draws.uniform(rows, length), "mask": mask}


def policy_tokens(rows, length, *, drift=0.1, outliers=0):
    """`outliers` tokens were far less likely under the old policy, as after a change of routing."""
    draws = Draws()
    log_probs = draws.log_probs(rows, length)
    old = (log_probs + drift * draws.normal(rows, length)).clamp(max=0)
    places = draws.integers(0, rows, outliers), draws.integers(0, length // 4, outliers)
    old[places] -= 5 + 2 * draws.uniform(outliers)
    return {
        "log_probs": log_probs,
        "old_log_probs": old,
        "advantages": draws.normal(rows, 1).repeat(1, length),
        "mask": draws.padded(rows, length),
    }


def reference_tokens(rows, length, *, drift=0.2):
    draws = Draws()
    log_probs = draws.log_probs(rows, length)
    # Policies agree on the likely tokens, and differ on the rest.
    ref = log_probs * torch.exp(drift * draws.normal(rows, length))
    return {"log_probs": log_probs, "ref_log_probs": ref, "mask": draws.padded(rows, length)}


def next_tokens(positions, vocabulary, *, spread=3.0, offset=0.0):
    """Logits, and a token sampled from each."""
    draws = Draws()
    logits = offset + spread * draws.normal(1, positions, vocabulary)
    ids = torch.multinomial(logits[0].softmax(-1), 1, generator=draws.generator)
    return {"logits": logits, "token_ids": ids.reshape(1, positions)}


def two_models(positions, vocabulary):
    logits = next_tokens(positions, vocabulary)["logits"]
    return {"logits": logits, "ref_logits": logits + 0.5 * Draws(1).normal(*logits.shape)}


def groups(prompts, size, *, first_id=0, unscored=0.0):
    draws = Draws()
    rewards = draws.uniform(prompts, 1) + 0.3 * draws.normal(prompts, size)
    rewards[draws.uniform(prompts, size) < unscored] = torch.nan
    ids = first_id + torch.arange(prompts).repeat_interleave(size)
    return {"rewards": rewards.flatten(), "group_ids": ids}


def generations(rows, length, eos):
    """Answers that are padded with their stop token."""
    draws = Draws()
    ids = torch.where(draws.padded(rows, length), draws.integers(3, 50_000, rows, length), eos)
    return {"token_ids": ids, "eos_ids": eos}


def replayed(size):
    draws = Draws()
    return {"rewards": draws.normal(size), "terminated": draws.uniform(size) < 0.02}


def atoms(size, bound):
    logits = Draws(1).normal(size, 51)
    return replayed(size) | {"next_logits": logits, "v_min": -bound, "v_max": bound}


def quantiles(size, count):
    draws = Draws()
    own, targets = (3 + draws.normal(size, count).sort().values for _ in range(2))
    return {"quantiles": own, "target_quantiles": targets + 0.5}


def gaussian(size, dimensions, *, mean_scale, log_std, sample):
    """The parameters, and under the name `sample` a draw from them."""
    draws = Draws()
    mean = mean_scale * draws.normal(size, dimensions)
    log_std = log_std + 0.2 * draws.normal(size, dimensions)
    drawn = mean + log_std.exp() * draws.normal(size, dimensions)
    return {"mean": mean, "log_std": log_std, sample: drawn}
