"""The updates of PPO, SAC, TD3 and DQN as their papers give them, in plain float64 Torch.

Each starts from a learner's settings, weights and random stream, and calls none of rlnn's code.
"""

import copy
import math

import numpy as np
import torch
from torch.distributions import Categorical, Normal
from torch.nn.functional import linear, mse_loss


def remaining(schedule, progress):
    cosine = (1 + math.cos(math.pi * progress)) / 2
    return {"constant": 1, "linear": 1 - progress, "cosine": cosine}[schedule]


def tensors(*arrays):
    return [torch.tensor(np.array(x, float)) for x in arrays]


class Plain:
    def __init__(self, agent):
        self.config, self.rng, self.updates = agent.config, copy.deepcopy(agent._rng), 0
        self._weights = {k: tensors(x)[0].requires_grad_() for k, x in agent.weights().items()}
        self._optimizers = {}

    def weights(self):
        return {name: x.detach().numpy() for name, x in self._weights.items()}

    def of(self, *modules):
        return [x for name, x in self._weights.items() if name.partition(".")[0] in modules]

    def run(self, module, *inputs):
        x, last = torch.cat(inputs, -1), len(self.config.hidden)
        for at in range(last + 1):
            x = linear(x, *(self._weights[f"{module}.{kind}{at}"] for kind in ("weight", "bias")))
            x = x if at == last else getattr(torch, self.config.activation)(x)
        return x

    def descend(self, loss, progress, *modules):
        config, weights = self.config, self.of(*modules)
        adam = torch.optim.Adam(weights, eps=getattr(config, "adam_eps", 1e-8))
        adam = self._optimizers.setdefault(modules, adam)
        adam.param_groups[0]["lr"] = config.learning_rate * remaining(config.schedule, progress)
        adam.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, config.max_grad_norm or math.inf)
        adam.step()

    def follow(self, tau, *modules):
        for module in modules:
            for target, online in zip(self.of(f"target_{module}"), self.of(module), strict=True):
                target.data.lerp_(online.data, tau)

    def noise(self, like):
        return tensors(self.rng.standard_normal(like.shape, np.float32))[0]

    def twins(self, observations, actions, prefix=""):
        return torch.cat([self.run(prefix + q, observations, actions) for q in ("q1", "q2")], -1)

    def fit_twins(self, batch, next_values, progress):
        observations, actions, rewards, _, ended = tensors(*batch[:5])
        targets = rewards + self.config.gamma * (1 - ended) * next_values.detach()
        errors = self.twins(observations, actions) - targets[:, None]
        self.descend(errors.square().mean(0).sum(), progress, "q1", "q2")


class DQN(Plain):
    def update(self, batch, progress):
        config, rows = self.config, range(len(batch.rewards))
        observations, actions, rewards, following, ended = tensors(*batch[:5])
        best = self.run("q" if config.double_dqn else "target_q", following).argmax(1)
        ahead = (1 - ended) * self.run("target_q", following)[rows, best].detach()
        values = self.run("q", observations)[rows, actions.long()]
        self.descend(mse_loss(values, rewards + config.gamma * ahead), progress, "q")
        self.updates += 1
        self.follow(float(self.updates % config.target_update_every == 0), "q")


class TD3(Plain):
    def update(self, batch, progress):
        config, (observations, actions, _, following) = self.config, tensors(*batch[:4])
        noise = config.target_noise * self.noise(actions)
        noise = noise.clamp(-config.noise_clip, config.noise_clip)
        ahead = (self.run("target_actor", following).tanh() + noise).clamp(-1, 1)
        self.fit_twins(batch, self.twins(following, ahead, "target_").amin(1), progress)
        self.updates += 1
        if self.updates % config.policy_delay == 0:
            value = self.run("q1", observations, self.run("actor", observations).tanh())
            self.descend(-value.mean(), progress, "actor")
            self.follow(config.tau, "actor", "q1", "q2")


class SAC(Plain):
    def __init__(self, agent):
        super().__init__(agent)
        self.log_alpha = tensors(math.log(self.config.alpha))[0].requires_grad_()
        self.tuner = torch.optim.Adam([self.log_alpha], self.config.learning_rate)

    def sample(self, observations):
        mean, log_std = self.run("actor", observations).chunk(2, -1)
        normal = Normal(mean, log_std.clamp(-20, 2).exp())
        drawn = mean + normal.scale * self.noise(mean)
        return drawn.tanh(), (normal.log_prob(drawn) + 2 * drawn.cosh().log()).sum(-1)

    def update(self, batch, progress):
        config, alpha = self.config, self.log_alpha.exp().item()
        observations, following = tensors(batch.observations, batch.next_observations)
        ahead, log_probs = self.sample(following)
        soft = self.twins(following, ahead, "target_").amin(1) - alpha * log_probs
        self.fit_twins(batch, soft, progress)
        actions, log_probs = self.sample(observations)
        cost = alpha * log_probs - self.twins(observations, actions).amin(1)
        self.descend(cost.mean(), progress, "actor")
        if config.auto_entropy:
            target = -actions.shape[1] if config.target_entropy is None else config.target_entropy
            self.tuner.zero_grad()
            (-self.log_alpha.exp() * (log_probs.mean().item() + target)).backward()
            self.tuner.step()
        self.follow(config.tau, "q1", "q2")


class PPO(Plain):
    """The first update, for discrete actions."""

    def evaluate(self, observations, actions):
        policy = Categorical(logits=self.run("actor", observations))
        return policy.log_prob(actions), policy.entropy(), self.run("critic", observations)[..., 0]

    @torch.no_grad()
    def samples(self, rollout):
        config = self.config
        observations, actions, rewards, following, terminated, truncated = tensors(*rollout[:6])
        goes_on, steps = (1 - terminated) * (1 - truncated), rewards.shape[1]
        if config.scale_rewards:
            sums = rewards.clone()
            for t in range(1, steps):
                sums[:, t] += config.gamma * goes_on[:, t - 1] * sums[:, t - 1]
            rewards = rewards / sums.std(correction=0)
        log_probs, _, values = self.evaluate(observations, actions)
        ahead = (1 - terminated) * self.run("critic", following)[..., 0]
        advantages = rewards + config.gamma * ahead - values
        for t in reversed(range(steps - 1)):
            advantages[:, t] += config.gamma * config.lam * goes_on[:, t] * advantages[:, t + 1]
        return [x.flatten(0, 1) for x in (observations, actions, log_probs, values, advantages)]

    def update(self, rollout, progress):
        config, samples, size = self.config, self.samples(rollout), rollout.rewards.size
        clip = config.clip_eps * remaining(config.clip_schedule, progress)
        bonus = config.entropy_coef * remaining(config.entropy_schedule, progress)
        limit, parts = config.value_clip_eps or math.inf, math.ceil(size / config.minibatch_size)
        for _ in range(config.epochs):
            for rows in np.array_split(self.rng.permutation(size), parts):
                observations, actions, old, old_values, gains = (x[rows] for x in samples)
                returns = old_values + gains
                if config.whiten_advantages:
                    gains = (gains - gains.mean()) / (gains.var(correction=0) + 1e-8).sqrt()
                log_probs, entropy, values = self.evaluate(observations, actions)
                ratio = (log_probs - old).exp()
                gain = torch.min(ratio * gains, ratio.clamp(1 - clip, 1 + clip) * gains)
                held = values.clamp(old_values - limit, old_values + limit)
                error = torch.max((values - returns) ** 2, (held - returns) ** 2) / 2
                loss = config.value_coef * error - gain - bonus * entropy
                self.descend(loss.mean(), progress, "actor", "critic")
                if (ratio - 1 - ratio.log()).mean() > (config.target_kl or math.inf):
                    return
