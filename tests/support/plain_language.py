"""The updates of GRPO and token PPO as their papers give them, on transformers' own model.

Each starts from a learner's settings and the completions that it drew, and calls none of its code.
"""

import copy
import math
from functools import cache

import torch
import transformers
from plain_learners import remaining
from torch.nn.utils.rnn import pad_sequence

_USUAL = {"ddof": 1, "eps": 1e-6, "reduce": "token_mean", "kl": "k3", "cap": math.inf}
_USUAL |= {"dual_clip": math.inf}
PRESETS = {
    None: _USUAL,
    "trl": _USUAL | {"eps": 1e-4, "kl": "k3_ratio"},
    "verl": _USUAL | {"cap": 10.0, "dual_clip": 3.0},
    "tunix": _USUAL | {"reduce": "row_mean", "kl": "k1"},
    "mlx-lm-lora": _USUAL | {"ddof": 0, "eps": 1e-4, "reduce": "row_mean"},
}


@cache
def _stored(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval().double()
    model.get_input_embeddings().padding_idx = None
    return model


def _padded(rows):
    return pad_sequence(list(rows), batch_first=True)


def _whitened(x, mask, ddof):
    return (x - x[mask].mean()) / (x[mask].var(correction=ddof) + 1e-8).sqrt()


class Plain:
    def __init__(self, config):
        self.config, self.updates, self._optimizers = config, 0, {}
        self.reference = _stored(config.model_name)
        self.model = copy.deepcopy(self.reference)

    def weights(self):
        return {name: x.detach().numpy().copy() for name, x in self.model.named_parameters()}

    def read(self, prompts, completions):
        completions = [ids[: self.config.max_completion_length] for ids in completions]
        pairs = list(zip(prompts, completions, strict=True))
        self.inputs = _padded(torch.tensor([*prompt, *ids]) for prompt, ids in pairs)
        self.places = _padded(torch.arange(len(ids)) + len(prompt) - 1 for prompt, ids in pairs)
        self.mask = _padded(torch.ones(len(ids), dtype=bool) for ids in completions)
        self.ids = _padded(map(torch.tensor, completions))[..., None]

    def hidden(self, model):
        states = model.base_model(self.inputs).last_hidden_state
        return states[torch.arange(len(states))[:, None], self.places]

    def logits(self, model):
        return model.lm_head(self.hidden(model)) / self.config.temperature

    def log_probs(self, model):
        """Over the tokens that sampling keeps, and all that are as likely as the chosen one."""
        config, logits = self.config, self.logits(model)
        chosen = logits.gather(-1, self.ids)
        best = logits.topk(config.top_k or logits.shape[-1]).values
        needless = best.softmax(-1).cumsum(-1) - best.softmax(-1) >= config.top_p
        least = torch.min(best.masked_fill(needless, math.inf).amin(-1, True), chosen)
        return chosen[..., 0] - logits.masked_fill(logits < least, -math.inf).logsumexp(-1)

    def descend(self, loss, module, total, factor=1.0):
        config, betas = self.config, (self.config.adam_beta1, self.config.adam_beta2)
        adam = torch.optim.AdamW(module.parameters(), betas=betas, weight_decay=config.weight_decay)
        adam = self._optimizers.setdefault(module, adam)
        warm = min(1, self.updates / int(total * config.warmup_ratio)) if config.warmup_ratio else 1
        share = warm * remaining(config.lr_scheduler_type, self.updates / total)
        adam.param_groups[0]["lr"] = factor * config.learning_rate * share
        adam.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), config.max_grad_norm)
        adam.step()
        return loss.item()


class GRPO(Plain):
    def advantages(self, rewards, preset):
        groups, kind = rewards.view(-1, self.config.num_generations), self.config.advantage
        centred, size = groups - groups.mean(1, True), groups.shape[1]
        divisors = {
            "group": groups.std(1, correction=preset["ddof"], keepdim=True) + preset["eps"],
            "batch": groups.std(correction=preset["ddof"]) + preset["eps"],
            "leave_one_out": (size - 1) / size,
        }
        by_token = (centred / divisors.get(kind, 1)).view(-1, 1).expand(self.mask.shape)
        return _whitened(by_token, self.mask, preset["ddof"]) if kind == "whitened" else by_token

    def gains(self, log_probs, old, advantages, preset):
        config, gap = self.config, log_probs - old
        low, high = config.clip_eps, config.clip_eps_high or config.clip_eps
        if config.loss == "gmpo":
            gap = torch.where(advantages > 0, gap.clamp(max=high), gap.clamp(min=-low))
        if config.loss in ("gspo", "gmpo"):
            gap = (gap * self.mask).sum(1, True) / self.mask.sum(1, True)
        ratio, tau = gap.exp(), torch.where(advantages > 0, 1.0, 1.05)
        clipped = torch.min(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)
        beyond = (advantages < 0) & (ratio > preset["dual_clip"])
        return {
            "gmpo": ratio * advantages,
            "cispo": ratio.detach().clamp(max=5) * advantages * log_probs,
            "sapo": 4 / tau * torch.sigmoid(tau * (ratio - 1)) * advantages,
            "reinforce": advantages * log_probs,
        }.get(config.loss, torch.where(beyond, preset["dual_clip"] * advantages, clipped))

    def reduced(self, x, preset):
        config, lengths, sums = self.config, self.mask.sum(1), (x * self.mask).sum(1)
        usual = "row_mean" if config.loss in ("gspo", "gmpo") else preset["reduce"]
        return {
            "token_mean": sums.sum() / lengths.sum(),
            "row_mean": (sums / lengths).mean(),
            "row_sum": sums.mean(),
            "dr_grpo": sums.mean() / config.max_completion_length,
        }[config.aggregation or usual]

    def update(self, prompts, completions, rewards, total):
        config, preset, losses = self.config, PRESETS[self.config.preset], []
        self.read(prompts, completions)
        advantages, kept = self.advantages(torch.tensor(rewards, dtype=float), preset), 1
        with torch.no_grad():
            old, reference = self.log_probs(self.model), self.log_probs(self.reference)
        if config.entropy_filter.enabled:
            entropy = torch.distributions.Categorical(logits=self.logits(self.model)).entropy()
            kept = entropy >= entropy[self.mask].quantile(
                config.entropy_filter.top_entropy_quantile
            )
        for _ in range(config.num_iterations):
            log_probs = self.log_probs(self.model)
            gap = log_probs - reference
            k3 = (-gap).exp() - 1 + gap
            kls = {"k1": gap, "k2": gap**2 / 2, "k3": k3, "k3_ratio": k3 * (log_probs - old).exp()}
            kl = kls[config.kl_estimator or preset["kl"]].clamp(max=preset["cap"])
            cost = config.kl_coeff * kl - kept * self.gains(log_probs, old, advantages, preset)
            losses.append(self.descend(self.reduced(cost, preset), self.model, total))
        self.updates += 1
        return {"loss": sum(losses) / len(losses)}


class TokenPPO(Plain):
    def __init__(self, config):
        super().__init__(config)
        self.critic = copy.deepcopy(self.reference)
        self.critic.lm_head = torch.nn.Linear(self.critic.config.hidden_size, 1, dtype=float)
        for weight in self.critic.lm_head.parameters():
            weight.data.zero_()

    def values(self):
        return self.critic.lm_head(self.hidden(self.critic))[..., 0] * self.mask

    def update(self, prompts, completions, rewards, total):
        config, record = self.config, {"loss": 0.0, "critic_loss": 0.0}
        self.read(prompts, completions)
        with torch.no_grad():
            old, reference = self.log_probs(self.model), self.log_probs(self.reference)
            old_values, mask = self.values(), self.mask
        gains = -old_values
        gains[range(len(mask)), mask.sum(1) - 1] += torch.tensor(rewards, dtype=float)
        for t in reversed(range(mask.shape[1] - 1)):
            gains[:, t] += config.gamma * (old_values[:, t + 1] + config.lam * gains[:, t + 1])
        returns, clip, limit = gains + old_values, config.clip_eps, config.value_clip_eps
        gains = _whitened(gains, mask, 0) if config.whiten_advantages else gains
        for _ in range(config.num_iterations):
            log_probs, values = self.log_probs(self.model), self.values()
            ratio, gap = (log_probs - old).exp(), log_probs - reference
            gain = torch.min(ratio * gains, ratio.clamp(1 - clip, 1 + clip) * gains)
            cost = config.kl_coeff * ((-gap).exp() - 1 + gap) - gain
            held = values.clamp(old_values - limit, old_values + limit)
            error = torch.max((values - returns) ** 2, (held - returns) ** 2)[mask].mean() / 2
            record["loss"] += self.descend(cost[mask].mean(), self.model, total)
            record["critic_loss"] += self.descend(
                error, self.critic, total, config.critic_rate_factor
            )
        self.updates += 1
        return {name: x / config.num_iterations for name, x in record.items()}


def side_by_side(make, kind, reward, total):
    """Trains `make(rewards=...)` and a plain twin. Gives each one's moves, and its last record."""
    drawn, records = [], []

    def recorded(prompts, completion_ids, completions):
        scores = reward(completions)
        drawn.append((list(map(agent.tokenizer.encode, prompts)), completion_ids, scores))
        return scores

    agent = make(rewards=[recorded])
    plain, start = kind(agent.config), agent.weights()
    agent.learn(total, callbacks=[lambda _, record: records.append(record)])
    expected = [plain.update(*each, total) for each in drawn]
    ours, theirs = (
        torch.cat([torch.tensor(weights[k] - x).flatten() for k, x in start.items()])
        for weights in (agent.weights(), plain.weights())
    )
    return (ours, records[-1]), (theirs, expected[-1])


def distance(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())
