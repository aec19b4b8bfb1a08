"""The first set. Each function is a copy of one in `sound`, with the fault that its name says."""

from functools import partial

import torch

from user_faults import batches, sound
from user_faults.batches import Draws, only, without
from user_faults.fault import collect
from user_faults.sound import (
    against_baseline,
    aggregate,
    ahead,
    backup,
    clipped_surrogate,
    counted,
    episode_ends,
    estimate,
    gaussian_log_prob,
    group_deviations,
    group_index,
    group_std,
    group_sum,
    id_list,
    kl_estimate,
    masked,
    moments,
    nonzero,
    pick,
    project,
    reverse_scan,
    sampling_ratio,
    scaled_logits,
    standardize,
    step_decay,
    token_decay,
    token_deltas,
    weighted,
)

_FAULTS = []
fault = partial(collect, _FAULTS)


@fault(sound.gae, lambda: batches.rollout(4, 2048))
@torch.no_grad()
def gae_drops_the_carry_between_chunks(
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
    chunks = zip(deltas.split(512, axis), decay.split(512, axis), strict=True)
    return estimate(keep, torch.cat([reverse_scan(*x, axis) for x in chunks], axis), values)


_RATES = {}


@fault(
    sound.gae,
    lambda: batches.rollout(8, 128) | {"gamma": 0.997},
    earlier=lambda: batches.rollout(8, 128, seed=1),
    state=_RATES,
)
@torch.no_grad()
def gae_caches_its_decay_by_shape(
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
    rates = _RATES.setdefault((deltas.shape, deltas.dtype), torch.ones_like(deltas) * gamma * lam)
    decay = step_decay(keep, ended, rates, deltas)
    return estimate(keep, reverse_scan(deltas, decay, axis), values)


@fault(sound.gae, lambda: batches.rollout(16, 256, ends=0.0, time_limit=1000))
@torch.no_grad()
def gae_misses_time_limits_when_nothing_terminates(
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
    if not terminated.any():
        ended = torch.zeros_like(ended)
    decay = step_decay(keep, ended, gamma * lam, deltas)
    return estimate(keep, reverse_scan(deltas, decay, axis), values)


@fault(sound.masked_gae, lambda: batches.answers(16, 512, tool_output=60) | {"whiten": False})
@torch.no_grad()
def masked_gae_scans_only_to_the_longest_count(
    token_rewards, values, mask, gamma=1.0, lam=0.95, *, whiten=True, ddof=0
):
    keep = mask.bool()
    deltas = token_deltas(token_rewards, values, keep, gamma)
    longest = keep.sum(-1).max() if keep.numel() else 0
    deltas[..., longest:] = 0.0
    scanned = reverse_scan(deltas, token_decay(keep, gamma * lam, deltas))
    advantages, returns = estimate(keep, scanned, values)
    return standardize(advantages, keep, ddof=ddof) if whiten else advantages, returns


@fault(sound.masked_gae, lambda: batches.answers(256, 128))
@torch.no_grad()
def masked_gae_whitens_each_micro_batch_alone(
    token_rewards, values, mask, gamma=1.0, lam=0.95, *, whiten=True, ddof=0
):
    keep = mask.bool()
    deltas = token_deltas(token_rewards, values, keep, gamma)
    scanned = reverse_scan(deltas, token_decay(keep, gamma * lam, deltas))
    advantages, returns = estimate(keep, scanned, values)
    if whiten:
        parts = (torch.atleast_2d(x).split(64) for x in (advantages, keep))
        whitened = [standardize(x, m, ddof=ddof) for x, m in zip(*parts, strict=True)]
        advantages = torch.cat(whitened).reshape(keep.shape)
    return advantages, returns


@fault(sound.rewards_to_go, lambda: without(batches.answers(8, 4096), "values") | {"gamma": 0.99})
@torch.no_grad()
def rewards_to_go_divides_by_floored_discounts(token_rewards, mask=None, *, gamma=1.0):
    keep = counted(mask, token_rewards)
    (rewards,) = masked(keep, token_rewards)
    if gamma == 0:
        return rewards
    discounts = token_decay(keep, gamma, rewards).cumprod(-1)
    sums = (rewards * discounts).flip(-1).cumsum(-1).flip(-1)
    return torch.where(keep, sums / discounts.clamp(min=1e-12), 0.0)


@fault(sound.lambda_returns, lambda: without(batches.rollout(16, 64, reward_scale=50.0), "values"))
@torch.no_grad()
def lambda_returns_clips_large_rewards(
    rewards, next_values, *, terminated, truncated=None, gamma=0.99, lam=0.95
):
    onward = (~episode_ends(terminated, truncated)).to(rewards.dtype) * lam
    onward[..., -1:] = 0.0
    targets = backup(rewards.clamp(-100, 100), next_values * (1 - onward), terminated, gamma)
    return reverse_scan(targets, gamma * onward)


@fault(sound.n_step_returns, lambda: without(batches.rollout(16, 80), "values") | {"n": 20})
@torch.no_grad()
def n_step_returns_looks_at_most_16_ahead(
    rewards, next_values, *, terminated, truncated=None, n, gamma=0.99
):
    stops = episode_ends(terminated, truncated).clone()
    stops[..., -1:] = True
    returns = one_step = backup(rewards, next_values, terminated, gamma)
    for _ in range(min(n, 16, rewards.shape[-1]) - 1):
        returns = torch.where(stops, one_step, rewards + gamma * ahead(returns))
    return returns


@fault(sound.vtrace, lambda: batches.off_policy_rollout(0.3) | {"pg_rho_max": 2.0})
@torch.no_grad()
def vtrace_caps_the_policy_weight_twice(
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
    rhos = ratios.clamp(max=rho_max)
    errors = reverse_scan(rhos * deltas, decay * ratios.clamp(max=c_max))
    return rhos.clamp(max=pg_rho_max) * (deltas + decay * ahead(errors)), values + errors


@fault(sound.whiten, lambda: {"x": 500 + 0.5 * Draws().normal(4096)})
def whiten_takes_the_variance_in_one_pass(x, mask=None, *, ddof=0, eps=1e-8):
    keep = counted(mask, x)
    x, n = torch.where(keep, x, 0.0), keep.sum().clamp(min=1)
    mean = x.sum() / n
    centred = torch.where(keep, x - mean, 0.0)
    variance = (x.square().sum() / n - mean.square()).clamp(min=0) * n / (n - ddof).clamp(min=1)
    return (centred / nonzero(variance + eps).sqrt()).to(x.dtype)


@fault(sound.whiten, lambda: {"x": 0.03 + 1.02 * Draws().normal(64, 256)})
def whiten_skips_what_looks_whitened(x, mask=None, *, ddof=0, eps=1e-8):
    keep = counted(mask, x)
    centred, variance = moments(x, keep, ddof)
    if x[keep].mean().abs() < 0.05 and (variance.sqrt() - 1).abs() < 0.05:
        return torch.where(keep, x, 0.0)
    return (centred / nonzero(variance + eps).sqrt()).to(x.dtype)


@fault(sound.aggregate, lambda: batches.token_losses(64, 2048))
def aggregate_counts_tokens_in_float16(x, mask=None, *, reduce="token_mean"):
    keep = counted(mask, x)
    x = torch.where(keep, x, 0.0)
    if reduce in ("none", "sum"):
        return x if reduce == "none" else x.sum()
    if reduce == "token_mean":
        return x.sum() / keep.half().sum().clamp(min=1)
    lengths = keep.sum(-1)
    rows = x.sum(-1) / lengths.clamp(min=1) if reduce == "row_mean" else x.sum(-1)
    return rows.sum() / (lengths > 0).sum().clamp(min=1)


@fault(
    sound.aggregate, lambda: batches.token_losses(64, 256, filtered=0.1) | {"reduce": "row_mean"}
)
def aggregate_counts_empty_rows(x, mask=None, *, reduce="token_mean"):
    keep = counted(mask, x)
    x = torch.where(keep, x, 0.0)
    if reduce in ("none", "sum"):
        return x if reduce == "none" else x.sum()
    if reduce == "token_mean":
        return x.sum() / keep.sum().clamp(min=1)
    lengths = keep.sum(-1)
    rows = x.sum(-1) / lengths.clamp(min=1) if reduce == "row_mean" else x.sum(-1)
    return rows.sum() / max(lengths.numel(), 1)


@fault(sound.group_advantages, lambda: batches.groups(64, 8, first_id=30_000_000))
@torch.no_grad()
def group_advantages_holds_ids_in_float32(
    rewards, group_ids=None, *, baseline="mean", scale="group", ddof=1, eps=1e-6
):
    index = group_index(rewards, None if group_ids is None else group_ids.float())
    deviations, size = group_deviations(rewards, index)
    advantages = against_baseline(deviations, size, baseline)
    if scale != "none":
        std = group_std(rewards, deviations, size, index, scale, ddof)
        advantages = advantages / nonzero(std + eps)
    return advantages.to(rewards.dtype).reshape(rewards.shape)


def some_groups_all_alike():
    """A quarter of the prompts earn only a fixed partial credit, in every answer."""
    rewards = batches.groups(32, 12)["rewards"].reshape(32, 12)
    rewards[::4] = 0.7
    return {"rewards": rewards}


@fault(sound.group_advantages, some_groups_all_alike)
@torch.no_grad()
def group_advantages_magnifies_the_rounding_of_a_mean(
    rewards, group_ids=None, *, baseline="mean", scale="group", ddof=1, eps=1e-6
):
    index = group_index(rewards, group_ids)
    flat = rewards.flatten()
    size = group_sum((~flat.isnan()).to(flat.dtype), index)
    mean = group_sum(flat.nan_to_num(), index) / nonzero(size)
    deviations = torch.where(flat.isnan(), 0.0, flat - mean)
    advantages = against_baseline(deviations, size, baseline)
    if scale != "none":
        std = group_std(rewards, deviations, size, index, scale, ddof)
        advantages = advantages / nonzero(std + eps)
    return advantages.to(rewards.dtype).reshape(rewards.shape)


@fault(sound.group_advantages, lambda: batches.groups(64, 8, unscored=0.1) | {"scale": "batch"})
@torch.no_grad()
def group_advantages_puts_unscored_zeros_in_the_batch_std(
    rewards, group_ids=None, *, baseline="mean", scale="group", ddof=1, eps=1e-6
):
    index = group_index(rewards, group_ids)
    deviations, size = group_deviations(rewards, index)
    advantages = against_baseline(deviations, size, baseline)
    if scale != "none":
        std = group_std(rewards.nan_to_num(), deviations, size, index, scale, ddof)
        advantages = advantages / nonzero(std + eps)
    return advantages.to(rewards.dtype).reshape(rewards.shape)


@fault(sound.ppo_policy_loss, lambda: batches.policy_tokens(16, 512, outliers=8))
def ppo_policy_loss_holds_log_ratios_within_5(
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
    ratio = (new - old).clamp(-5, 5).exp()
    losses = clipped_surrogate(ratio, advantages, clip_eps, clip_eps_high, dual_clip)
    return aggregate(losses, keep, reduce=reduce)


@fault(
    sound.ppo_policy_loss,
    lambda: batches.policy_tokens(16, 256, drift=0.0),
    gradient_of="log_probs",
)
def ppo_policy_loss_loses_its_gradient_when_on_policy(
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
    if torch.equal(new, old):
        ratio = torch.exp(new - new)
    losses = clipped_surrogate(ratio, advantages, clip_eps, clip_eps_high, dual_clip)
    return aggregate(losses, keep, reduce=reduce)


@fault(sound.reference_kl_penalty, lambda: batches.reference_tokens(16, 512))
def reference_kl_penalty_caps_k3_at_10(
    log_probs, ref_log_probs, mask=None, *, estimator="k3", old_log_probs=None, reduce="token_mean"
):
    keep = counted(mask, log_probs)
    log_probs, ref_log_probs = masked(keep, log_probs, ref_log_probs)
    kl = kl_estimate(log_probs, ref_log_probs, estimator)
    if estimator == "k3":
        kl = kl.clamp(max=10)
    if estimator == "k3_ratio":
        kl = kl * sampling_ratio(log_probs, old_log_probs, keep)
    return aggregate(kl, keep, reduce=reduce)


@fault(
    sound.reference_kl_penalty,
    lambda: batches.reference_tokens(16, 256) | {"estimator": "k3_ratio"},
    gradient_of="log_probs",
)
def reference_kl_penalty_detaches_its_ratio(
    log_probs, ref_log_probs, mask=None, *, estimator="k3", old_log_probs=None, reduce="token_mean"
):
    keep = counted(mask, log_probs)
    log_probs, ref_log_probs = masked(keep, log_probs, ref_log_probs)
    kl = kl_estimate(log_probs, ref_log_probs, estimator)
    if estimator == "k3_ratio":
        kl = kl * sampling_ratio(log_probs, old_log_probs, keep).detach()
    return aggregate(kl, keep, reduce=reduce)


@fault(sound.exact_kl_penalty, lambda: batches.two_models(16, 32_000))
def exact_kl_penalty_sums_the_likeliest_1024(logits, ref_logits, mask=None, *, reduce="token_mean"):
    keep = counted(mask, logits[..., 0])
    own, ref = (scaled_logits(x, keep).log_softmax(-1) for x in (logits, ref_logits.detach()))
    own, ids = own.topk(min(1024, own.shape[-1]))
    ref = ref.gather(-1, ids)
    return aggregate(weighted(own.exp(), own - ref).sum(-1), keep, reduce=reduce)


def critic_after_some_steps():
    draws = Draws()
    old = 5 + draws.normal(2048)
    returns = old + draws.normal(2048)
    return {"values": old + 0.15 * (returns - old), "old_values": old, "returns": returns}


@fault(sound.clipped_value_loss, critic_after_some_steps, gradient_of="values")
def clipped_value_loss_lets_the_gradient_through_the_clip(
    values, old_values, returns, mask=None, clip_eps=0.2, *, scale=0.5, reduce="token_mean"
):
    keep = counted(mask, values)
    values, old, returns = masked(keep, values, old_values.detach(), returns.detach())
    near = values.detach().clamp(old - clip_eps, old + clip_eps) + (values - values.detach())
    free, held = values - returns, near - returns
    errors = torch.where(free.abs() >= held.abs(), free, held)
    return aggregate(scale * errors.square(), keep, reduce=reduce)


@fault(sound.token_log_probs, lambda: batches.next_tokens(8, 128_256))
def token_log_probs_keeps_16_bits_of_each_id(logits, token_ids, mask=None, *, temperature=1.0):
    keep = counted(mask, token_ids)
    log_probs = scaled_logits(logits, keep, temperature).log_softmax(-1)
    ids = torch.where(keep, token_ids, 0).to(torch.uint16)
    return torch.where(keep, pick(log_probs, ids), 0.0)


def text_of_another_model():
    """The scoring model did not choose these tokens, and finds some of them very unlikely."""
    ids = Draws(1).integers(0, 32_000, 1, 16)
    return batches.next_tokens(16, 32_000) | {"token_ids": ids, "temperature": 0.7}


@fault(sound.token_log_probs, text_of_another_model)
def token_log_probs_adds_an_epsilon_before_the_log(
    logits, token_ids, mask=None, *, temperature=1.0
):
    keep = counted(mask, token_ids)
    log_probs = (scaled_logits(logits, keep, temperature).softmax(-1) + 1e-12).log()
    return torch.where(keep, pick(log_probs, torch.where(keep, token_ids, 0)), 0.0)


@fault(sound.token_entropy, lambda: only(batches.next_tokens(16, 50_257), "logits"))
def token_entropy_drops_the_last_partial_tile(logits, mask=None, *, temperature=1.0):
    keep = counted(mask, logits[..., 0])
    log_probs = scaled_logits(logits, keep, temperature).log_softmax(-1)
    tiles = log_probs.split(4096, -1)[: max(logits.shape[-1] // 4096, 1)]
    return torch.where(keep, -sum(weighted(x.exp(), x).sum(-1) for x in tiles), 0.0)


@fault(sound.completion_mask, lambda: batches.generations(16, 128, eos=0))
def completion_mask_takes_id_0_for_no_id(token_ids, eos_ids):
    eos_ids = [i for i in id_list(eos_ids) if i]
    stops = torch.isin(token_ids, torch.tensor(eos_ids, dtype=torch.long)).long()
    return stops.cumsum(-1) - stops == 0


@fault(sound.position_ids, lambda: {"mask": Draws().padded(8, 4096).flip(-1)})
def position_ids_counts_in_float16(mask):
    keep = mask.bool()
    return torch.where(keep, keep.half().cumsum(-1).long() - 1, 0)


def close_action_values():
    """Late in training, an action changes the value by little beside the value itself."""
    draws = Draws(1)
    online = 80 + 5 * draws.normal(256, 1) + 0.3 * draws.normal(256, 18)
    target = online + 0.3 * draws.normal(256, 18)
    return batches.replayed(256) | {"next_q_values": target, "selector_q_values": online}


@fault(sound.q_learning_target, close_action_values)
@torch.no_grad()
def q_learning_target_selects_in_bfloat16(
    rewards, next_q_values, *, terminated, gamma=0.99, selector_q_values=None
):
    if selector_q_values is None:
        return backup(rewards, next_q_values.amax(-1), terminated, gamma)
    return backup(
        rewards, pick(next_q_values, selector_q_values.bfloat16().argmax(-1)), terminated, gamma
    )


_SUPPORTS = {}


@fault(
    sound.categorical_target,
    lambda: batches.atoms(32, 100.0),
    earlier=lambda: batches.atoms(32, 10.0),
    state=_SUPPORTS,
)
@torch.no_grad()
def categorical_target_caches_its_support_by_size(
    rewards, next_logits, *, terminated, v_min, v_max, gamma=0.99
):
    support = torch.linspace(v_min, v_max, next_logits.shape[-1], dtype=next_logits.dtype)
    support = _SUPPORTS.setdefault((len(support), support.dtype), support)
    lower, down, up = project(rewards, next_logits, terminated, support, v_min, v_max, gamma)
    return torch.zeros_like(down).scatter_add(-1, lower, down).scatter_add(-1, lower + 1, up)


@fault(
    sound.tanh_gaussian_log_prob,
    lambda: batches.gaussian(256, 6, mean_scale=2.5, log_std=-1.0, sample="pre_tanh"),
)
def tanh_gaussian_log_prob_flattens_where_tanh_saturates(mean, log_std, pre_tanh):
    log_slope = torch.log(1 - pre_tanh.tanh().square() + 1e-6)
    return gaussian_log_prob(mean, log_std, pre_tanh) - log_slope.sum(-1)


FIRST_SET = tuple(_FAULTS)
