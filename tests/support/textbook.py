"""Functions written as CleanRL, TRL and verl write them, for `check_function` to judge."""

import torch


def masked_mean(x, mask):
    return (x * mask).sum() / mask.sum().clamp(min=1)


def row_mean(x, mask):
    return ((x * mask).sum(-1) / mask.sum(-1).clamp(min=1)).mean()


def clipped(ratio, advantages, eps):
    return torch.max(-advantages * ratio, -advantages * ratio.clamp(1 - eps, 1 + eps))


def ppo_loss(logprobs, old_logprobs, advantages, mask, clip_coef=0.2):
    logratio = logprobs - old_logprobs
    ratio = logratio.exp()
    metrics = {
        "approx_kl": masked_mean((ratio - 1) - logratio, mask).item(),
        "clipfrac": masked_mean(((ratio - 1).abs() > clip_coef).float(), mask),
    }
    return masked_mean(clipped(ratio, advantages, clip_coef), mask), metrics


def gae(rewards, values, dones, last_value, gamma=0.99, gae_lambda=0.95):
    advantages, carried, steps = torch.zeros_like(rewards), 0, rewards.shape[-1]
    for t in reversed(range(steps)):
        next_value = last_value if t == steps - 1 else values[:, t + 1]
        alive = 1.0 - dones[:, t]
        delta = rewards[:, t] + gamma * next_value * alive - values[:, t]
        advantages[:, t] = carried = delta + gamma * gae_lambda * alive * carried
    return advantages, advantages + values


def whitened_gae(rewards, values, dones, last_value, gamma=0.99, gae_lambda=0.95):
    advantages, returns = gae(rewards, values, dones, last_value, gamma, gae_lambda)
    return (advantages - advantages.mean()) / (advantages.std() + 1e-8), returns


def gspo_loss(log_prob, old_log_prob, advantages, response_mask, clip_ratio=3e-4):
    lengths = response_mask.sum(-1, keepdim=True).clamp(min=1)
    ratio = (((log_prob - old_log_prob) * response_mask).sum(-1, keepdim=True) / lengths).exp()
    return row_mean(clipped(ratio, advantages, clip_ratio), response_mask)


def sapo_loss(log_prob, old_log_prob, advantages, response_mask, tau_pos=1.0, tau_neg=1.1):
    tau = torch.where(advantages > 0, tau_pos, tau_neg)
    gate = torch.sigmoid(tau * ((log_prob - old_log_prob).exp() - 1)) * 4 / tau
    return masked_mean(-gate * advantages, response_mask), {}


def dr_grpo_loss(logps, old_logps, advantages, completion_mask, epsilon=0.2, max_length=None):
    losses = clipped((logps - old_logps).exp(), advantages, epsilon)
    return (losses * completion_mask).sum() / (len(losses) * (max_length or losses.shape[1]))


def dr_grpo_advantages(rewards):
    return rewards - rewards.mean(dim=1, keepdim=True)


def low_variance_kl(logprob, ref_logprob, mask, bound=20, cap=10):
    gap = (ref_logprob - logprob).clamp(-bound, bound)
    return masked_mean((gap.exp() - gap - 1).clamp(-cap, cap), mask)
