"""Plain PyTorch versions of rlnn's functions, and the helpers that their faulty copies share."""

import math

import torch

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def method(spec):
    """Names the rlnn method that a function stands for."""

    def mark(fn):
        fn.spec = spec
        return fn

    return mark


def counted(mask, like):
    return torch.ones_like(like, dtype=torch.bool) if mask is None else mask.bool()


def masked(keep, *tensors):
    return [torch.where(keep, x, 0.0) for x in tensors]


def episode_ends(terminated, truncated):
    return terminated.bool() if truncated is None else terminated.bool() | truncated.bool()


def backup(rewards, next_values, terminated, gamma):
    return rewards + gamma * torch.where(terminated.bool(), 0.0, next_values)


def ahead(x, steps=1):
    """x[t + steps] along the last axis, and 0 after the end."""
    return torch.cat([x[..., steps:], torch.zeros_like(x[..., :steps])], -1)


def reverse_scan(x, decay, axis=-1, carry=0.0):
    x, decay = x.movedim(axis, 0), decay.movedim(axis, 0)
    out = torch.empty_like(x)
    for t in reversed(range(len(x))):
        out[t] = carry = x[t] + decay[t] * carry
    return out.movedim(0, axis)


def step_decay(keep, ended, rate, like):
    """A masked step passes the running sum along, and an episode's end stops it."""
    return torch.where(keep, (~ended).to(like.dtype) * rate, 1.0)


def token_decay(keep, rate, like):
    return torch.where(keep, torch.ones_like(like) * rate, 1.0)


def token_deltas(token_rewards, values, keep, gamma):
    (values,) = masked(keep, values)
    next_values = ahead(reverse_scan(values, (~keep).to(values.dtype)))
    return torch.where(keep, token_rewards + gamma * next_values - values, 0.0)


def estimate(keep, advantages, values):
    return tuple(masked(keep, advantages, advantages + values))


def moments(x, keep, ddof):
    """Deviations and variance in float64. Taking one entry off first keeps equal values at 0."""
    x = torch.where(keep, x, 0.0).double()
    n = keep.sum()
    shifted = torch.where(keep, x - x.detach()[keep][:1].sum(), 0.0)
    centred = torch.where(keep, shifted - shifted.sum() / n.clamp(min=1), 0.0)
    return centred, centred.square().sum() / (n - ddof).clamp(min=1)


def nonzero(x):
    return torch.where(x == 0, 1.0, x)


@torch.no_grad()
def gae(
    rewards,
    values,
    next_values,
    *,
    terminated,
    truncated=None,
    mask=None,
    gamma=0.99,
    lam=0.95,
    axis=-1,
):
    keep, ended = counted(mask, rewards), episode_ends(terminated, truncated)
    deltas = torch.where(keep, backup(rewards, next_values, terminated, gamma) - values, 0.0)
    decay = step_decay(keep, ended, gamma * lam, deltas)
    return estimate(keep, reverse_scan(deltas, decay, axis), values)


@torch.no_grad()
def masked_gae(token_rewards, values, mask, gamma=1.0, lam=0.95, *, whiten=True, ddof=0):
    keep = mask.bool()
    deltas = token_deltas(token_rewards, values, keep, gamma)
    scanned = reverse_scan(deltas, token_decay(keep, gamma * lam, deltas))
    advantages, returns = estimate(keep, scanned, values)
    return standardize(advantages, keep, ddof=ddof) if whiten else advantages, returns


@torch.no_grad()
def lambda_returns(rewards, next_values, *, terminated, truncated=None, gamma=0.99, lam=0.95):
    onward = (~episode_ends(terminated, truncated)).to(rewards.dtype) * lam
    onward[..., -1:] = 0.0
    targets = backup(rewards, next_values * (1 - onward), terminated, gamma)
    return reverse_scan(targets, gamma * onward)


@torch.no_grad()
def n_step_returns(rewards, next_values, *, terminated, truncated=None, n, gamma=0.99):
    stops = episode_ends(terminated, truncated).clone()
    stops[..., -1:] = True
    returns = one_step = backup(rewards, next_values, terminated, gamma)
    for _ in range(min(n, rewards.shape[-1]) - 1):
        returns = torch.where(stops, one_step, rewards + gamma * ahead(returns))
    return returns


@torch.no_grad()
def vtrace(
    rewards,
    values,
    next_values,
    log_ratios,
    *,
    terminated,
    truncated=None,
    gamma=0.99,
    lam=1.0,
    rho_max=1.0,
    c_max=1.0,
    pg_rho_max=1.0,
):
    ratios = log_ratios.clamp(-20, 20).exp()
    deltas = backup(rewards, next_values, terminated, gamma) - values
    decay = (~episode_ends(terminated, truncated)).to(deltas.dtype) * (gamma * lam)
    errors = reverse_scan(ratios.clamp(max=rho_max) * deltas, decay * ratios.clamp(max=c_max))
    return ratios.clamp(max=pg_rho_max) * (deltas + decay * ahead(errors)), values + errors


@torch.no_grad()
def rewards_to_go(token_rewards, mask=None, *, gamma=1.0):
    keep = counted(mask, token_rewards)
    (rewards,) = masked(keep, token_rewards)
    return torch.where(keep, reverse_scan(rewards, token_decay(keep, gamma, rewards)), 0.0)


@torch.no_grad()
def reinforce_pp_advantages(token_rewards, mask=None, *, gamma=1.0, ddof=0):
    returns = rewards_to_go(token_rewards, mask, gamma=gamma)
    return whiten(returns, mask, ddof=ddof), returns


def kl_estimate(log_probs, ref_log_probs, estimator):
    gap = log_probs - ref_log_probs.detach()
    if estimator == "k1":
        return gap
    if estimator == "k2":
        return 0.5 * gap * gap
    gap = gap.clamp(-20, 20)
    return torch.expm1(-gap) + gap


@torch.no_grad()
def kl_shaped_rewards(
    token_rewards, log_probs, ref_log_probs, mask=None, *, kl_coef, estimator="k1"
):
    shaped = token_rewards - kl_coef * kl_estimate(log_probs, ref_log_probs, estimator)
    return torch.where(counted(mask, shaped), shaped, 0.0)


def whiten(x, mask=None, *, ddof=0, eps=1e-8):
    centred, variance = moments(x, counted(mask, x), ddof)
    return (centred / nonzero(variance + eps).sqrt()).to(x.dtype)


# For the functions in which an argument hides the name.
standardize = whiten


def aggregate(x, mask=None, *, reduce="token_mean"):
    keep = counted(mask, x)
    x = torch.where(keep, x, 0.0)
    if reduce in ("none", "sum"):
        return x if reduce == "none" else x.sum()
    if reduce == "token_mean":
        return x.sum() / keep.sum().clamp(min=1)
    lengths = keep.sum(-1)
    rows = x.sum(-1) / lengths.clamp(min=1) if reduce == "row_mean" else x.sum(-1)
    return rows.sum() / (lengths > 0).sum().clamp(min=1)


def group_index(rewards, group_ids):
    """Each sample's group, flat and numbered from 0."""
    if group_ids is None:
        return torch.arange(len(rewards)).repeat_interleave(rewards.shape[1])
    return group_ids.unique(return_inverse=True)[1]


def group_sum(x, index):
    return torch.zeros_like(x).index_add(0, index, x)[index]


def group_deviations(rewards, index):
    """Flat deviations from the group's mean, in float64, and the group's scored samples."""
    flat = rewards.flatten().double()
    scored = ~flat.isnan()
    size = group_sum(scored.double(), index)
    best = torch.full_like(flat, -math.inf)
    best = best.scatter_reduce(0, index, torch.where(scored, flat, -math.inf), "amax")[index]
    shifted = torch.where(scored, flat - best, 0.0)
    return torch.where(scored, shifted - group_sum(shifted, index) / nonzero(size), 0.0), size


def group_std(rewards, deviations, size, index, scale, ddof):
    if scale == "batch":
        return moments(rewards, ~rewards.isnan(), ddof)[1].sqrt()
    return (group_sum(deviations.square(), index) / (size - ddof).clamp(min=1)).sqrt()


def against_baseline(deviations, size, baseline):
    return deviations if baseline == "mean" else deviations * size / (size - 1).clamp(min=1)


@torch.no_grad()
def group_advantages(rewards, group_ids=None, *, baseline="mean", scale="group", ddof=1, eps=1e-6):
    index = group_index(rewards, group_ids)
    deviations, size = group_deviations(rewards, index)
    advantages = against_baseline(deviations, size, baseline)
    if scale != "none":
        std = group_std(rewards, deviations, size, index, scale, ddof)
        advantages = advantages / nonzero(std + eps)
    return advantages.to(rewards.dtype).reshape(rewards.shape)


def clipped_surrogate(ratio, advantages, clip_eps, clip_eps_high, dual_clip):
    high = clip_eps if clip_eps_high is None else clip_eps_high
    free = -advantages * ratio
    held = -advantages * ratio.detach().clamp(1 - clip_eps, 1 + high)
    losses = torch.where(free < held, held, free)
    if dual_clip is None:
        return losses
    return torch.where((advantages < 0) & (ratio > dual_clip), -advantages * dual_clip, losses)


def ppo_policy_loss(
    log_probs,
    old_log_probs,
    advantages,
    mask=None,
    clip_eps=0.2,
    *,
    clip_eps_high=None,
    dual_clip=None,
    reduce="token_mean",
):
    keep = counted(mask, log_probs)
    new, old, advantages = masked(keep, log_probs, old_log_probs.detach(), advantages.detach())
    ratio = (new - old).clamp(-20, 20).exp()
    losses = clipped_surrogate(ratio, advantages, clip_eps, clip_eps_high, dual_clip)
    return aggregate(losses, keep, reduce=reduce)


def reinforce_loss(log_probs, advantages, mask=None, *, reduce="token_mean"):
    keep = counted(mask, log_probs)
    log_probs, advantages = masked(keep, log_probs, advantages.detach())
    return aggregate(-advantages * log_probs, keep, reduce=reduce)


def sampling_ratio(log_probs, old_log_probs, keep):
    old = log_probs if old_log_probs is None else torch.where(keep, old_log_probs, 0.0)
    return (log_probs - old.detach()).clamp(-20, 20).exp()


def reference_kl_penalty(
    log_probs, ref_log_probs, mask=None, *, estimator="k3", old_log_probs=None, reduce="token_mean"
):
    keep = counted(mask, log_probs)
    log_probs, ref_log_probs = masked(keep, log_probs, ref_log_probs)
    kl = kl_estimate(log_probs, ref_log_probs, estimator)
    if estimator == "k3_ratio":
        kl = kl * sampling_ratio(log_probs, old_log_probs, keep)
    return aggregate(kl, keep, reduce=reduce)


def scaled_logits(logits, keep, temperature=1.0):
    return torch.where(keep[..., None], logits, 0.0) / temperature


def weighted(probs, x):
    """probs · x, where 0 · inf is 0."""
    return probs * torch.where(probs == 0, 0.0, x)


def pick(table, ids):
    return table.gather(-1, ids.long()[..., None])[..., 0]


def exact_kl_penalty(logits, ref_logits, mask=None, *, reduce="token_mean"):
    keep = counted(mask, logits[..., 0])
    own, ref = (scaled_logits(x, keep).log_softmax(-1) for x in (logits, ref_logits.detach()))
    return aggregate(weighted(own.exp(), own - ref).sum(-1), keep, reduce=reduce)


def clipped_value_loss(
    values, old_values, returns, mask=None, clip_eps=0.2, *, scale=0.5, reduce="token_mean"
):
    keep = counted(mask, values)
    values, old, returns = masked(keep, values, old_values.detach(), returns.detach())
    near = values.detach().clamp(old - clip_eps, old + clip_eps)
    free, held = values - returns, near - returns
    errors = torch.where(free.abs() >= held.abs(), free, held)
    return aggregate(scale * errors.square(), keep, reduce=reduce)


def token_log_probs(logits, token_ids, mask=None, *, temperature=1.0):
    keep = counted(mask, token_ids)
    log_probs = scaled_logits(logits, keep, temperature).log_softmax(-1)
    return torch.where(keep, pick(log_probs, torch.where(keep, token_ids, 0)), 0.0)


def token_entropy(logits, mask=None, *, temperature=1.0):
    keep = counted(mask, logits[..., 0])
    log_probs = scaled_logits(logits, keep, temperature).log_softmax(-1)
    return torch.where(keep, -weighted(log_probs.exp(), log_probs).sum(-1), 0.0)


def truncate(log_probs, top_k, top_p):
    if top_k is None and top_p == 1:
        return log_probs
    best = log_probs.sort(-1, descending=True).values[..., :top_k]
    if top_p < 1:
        probs = best.softmax(-1)
        best = torch.where(probs.cumsum(-1) - probs >= top_p, math.inf, best)
    floor = best.amin(-1, keepdim=True)
    return torch.where(log_probs < floor, -math.inf, log_probs).log_softmax(-1)


def draw(log_probs, uniform):
    cumulative = log_probs.exp().cumsum(-1)
    total = cumulative[..., -1:]
    ids = ((cumulative <= uniform[..., None] * total) & (cumulative < total)).sum(-1)
    return ids, pick(log_probs, ids)


@torch.no_grad()
def sample_tokens(logits, uniform, *, temperature=1.0, top_k=None, top_p=1.0):
    return draw(truncate((logits / temperature).log_softmax(-1), top_k, top_p), uniform)


def upper_quantile(x, quantile):
    if len(x) == 0:
        return math.inf
    return x.sort().values[math.ceil((len(x) - 1) * quantile * (1 - 2**-22))]


@torch.no_grad()
def high_entropy_mask(entropy, mask=None, *, quantile=0.8):
    keep = counted(mask, entropy)
    return (keep & (entropy >= upper_quantile(entropy[keep], quantile))).to(entropy.dtype)


def id_list(ids):
    return [ids] if isinstance(ids, int) else list(ids)


def completion_mask(token_ids, eos_ids):
    stops = torch.isin(token_ids, torch.tensor(id_list(eos_ids), dtype=torch.long)).long()
    return stops.cumsum(-1) - stops == 0


def position_ids(mask):
    keep = mask.bool()
    return torch.where(keep, keep.cumsum(-1) - 1, 0)


@torch.no_grad()
def q_learning_target(rewards, next_q_values, *, terminated, gamma=0.99, selector_q_values=None):
    if selector_q_values is None:
        return backup(rewards, next_q_values.amax(-1), terminated, gamma)
    return backup(rewards, pick(next_q_values, selector_q_values.argmax(-1)), terminated, gamma)


@torch.no_grad()
def twin_q_target(
    rewards,
    next_q_values,
    twin_next_q_values,
    *,
    terminated,
    gamma=0.99,
    next_log_probs=None,
    alpha=None,
):
    value = torch.minimum(next_q_values, twin_next_q_values)
    if alpha is not None:
        value = value - alpha * next_log_probs
    return backup(rewards, value, terminated, gamma)


def project(rewards, next_logits, terminated, support, v_min, v_max, gamma):
    """For each moved atom: its lower neighbour, and the masses for that one and the next."""
    atoms, dead = next_logits.shape[-1], terminated.bool()[..., None]
    probs = torch.where(dead, 0.0, next_logits).softmax(-1)
    moved = backup(rewards[..., None], support, dead, gamma)
    place = ((moved - v_min) / ((v_max - v_min) / (atoms - 1))).clamp(0, atoms - 1)
    lower = place.floor().clamp(max=atoms - 2)
    return lower.long(), probs * (lower + 1 - place), probs * (place - lower)


@torch.no_grad()
def categorical_target(rewards, next_logits, *, terminated, v_min, v_max, gamma=0.99):
    support = torch.linspace(v_min, v_max, next_logits.shape[-1], dtype=next_logits.dtype)
    lower, down, up = project(rewards, next_logits, terminated, support, v_min, v_max, gamma)
    return torch.zeros_like(down).scatter_add(-1, lower, down).scatter_add(-1, lower + 1, up)


def midpoints(n, dtype):
    return (torch.arange(n, dtype=dtype) + 0.5) / n


def pinball(quantiles, target_quantiles, keep, tau, delta):
    own, targets = masked(keep[..., None], quantiles, target_quantiles.detach())
    gaps = targets[..., None, :] - own[..., None]
    slope = gaps.detach().clamp(-delta, delta)
    sizes = slope * (gaps - 0.5 * slope) if delta > 0 else gaps.abs()
    return (torch.where(gaps < 0, 1 - tau[:, None], tau[:, None]) * sizes).mean(-1).sum(-1)


def quantile_value_loss(quantiles, target_quantiles, mask=None, *, delta=1.0, reduce="token_mean"):
    keep, tau = counted(mask, quantiles[..., 0]), midpoints(quantiles.shape[-1], quantiles.dtype)
    return aggregate(pinball(quantiles, target_quantiles, keep, tau, delta), keep, reduce=reduce)


@method("Gaussian.log_prob")
def gaussian_log_prob(mean, log_std, actions):
    z = (actions - mean) * torch.exp(-log_std)
    return (-0.5 * z.square() - log_std - HALF_LOG_2PI).sum(-1)


@method("TanhGaussian.log_prob_of_pre_tanh")
def tanh_gaussian_log_prob(mean, log_std, pre_tanh):
    log_slope = 2 * (math.log(2) - torch.logaddexp(pre_tanh, -pre_tanh))
    return gaussian_log_prob(mean, log_std, pre_tanh) - log_slope.sum(-1)
