"""The second set. Each function is a copy of one in `sound`, with the fault that its name says."""

import math
from functools import partial

import torch

from user_faults import batches, sound
from user_faults.batches import Draws, only, without
from user_faults.fault import collect
from user_faults.sound import (
    HALF_LOG_2PI,
    against_baseline,
    aggregate,
    ahead,
    backup,
    clipped_surrogate,
    counted,
    draw,
    episode_ends,
    estimate,
    group_deviations,
    group_index,
    group_std,
    group_sum,
    id_list,
    kl_estimate,
    masked,
    midpoints,
    moments,
    nonzero,
    pick,
    pinball,
    project,
    reverse_scan,
    rewards_to_go,
    sampling_ratio,
    scaled_logits,
    standardize,
    step_decay,
    token_decay,
    token_deltas,
    truncate,
    upper_quantile,
    weighted,
)

_FAULTS = []
fault = partial(collect, _FAULTS)


@fault(sound.gae, lambda: batches.rollout(8, 128) | {"lam": 0.0})
@torch.no_grad()
def gae_takes_a_lambda_of_0_for_unset(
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
    decay = step_decay(keep, ended, gamma * (lam or 0.95), deltas)
    return estimate(keep, reverse_scan(deltas, decay, axis), values)


_CARRIES = {}


@fault(
    sound.gae,
    lambda: batches.rollout(8, 128),
    earlier=lambda: batches.rollout(8, 128, seed=1),
    state=_CARRIES,
)
@torch.no_grad()
def gae_starts_from_the_carry_of_its_last_call(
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
    key = deltas.shape, deltas.dtype, axis
    advantages = reverse_scan(deltas, decay, axis, _CARRIES.get(key, 0.0))
    if advantages.numel():
        _CARRIES[key] = advantages.select(axis, 0)
    return estimate(keep, advantages, values)


@fault(sound.masked_gae, lambda: batches.answers(4, 3072) | {"lam": 1.0})
@torch.no_grad()
def masked_gae_doubles_its_reach_only_ten_times(
    token_rewards, values, mask, gamma=1.0, lam=0.95, *, whiten=True, ddof=0
):
    keep = mask.bool()
    deltas = token_deltas(token_rewards, values, keep, gamma)
    scanned, decay = deltas, token_decay(keep, gamma * lam, deltas)
    for level in range(10):
        scanned, decay = scanned + decay * ahead(scanned, 2**level), decay * ahead(decay, 2**level)
    advantages, returns = estimate(keep, scanned, values)
    return standardize(advantages, keep, ddof=ddof) if whiten else advantages, returns


@fault(sound.masked_gae, lambda: batches.answers(16, 512, tool_output=40))
@torch.no_grad()
def masked_gae_decays_across_masked_tokens(
    token_rewards, values, mask, gamma=1.0, lam=0.95, *, whiten=True, ddof=0
):
    keep = mask.bool()
    deltas = token_deltas(token_rewards, values, keep, gamma)
    scanned = reverse_scan(deltas, torch.ones_like(deltas) * (gamma * lam))
    advantages, returns = estimate(keep, scanned, values)
    return standardize(advantages, keep, ddof=ddof) if whiten else advantages, returns


@fault(
    sound.lambda_returns,
    lambda: without(batches.rollout(4, 1000, ends=0.0), "values") | {"gamma": 0.999, "lam": 1.0},
)
@torch.no_grad()
def lambda_returns_holds_gamma_in_float16(
    rewards, next_values, *, terminated, truncated=None, gamma=0.99, lam=0.95
):
    gamma = torch.as_tensor(gamma).half().item()
    onward = (~episode_ends(terminated, truncated)).to(rewards.dtype) * lam
    onward[..., -1:] = 0.0
    targets = backup(rewards, next_values * (1 - onward), terminated, gamma)
    return reverse_scan(targets, gamma * onward)


@fault(
    sound.n_step_returns,
    lambda: without(batches.rollout(16, 128, time_limit=200), "values") | {"n": 5},
)
@torch.no_grad()
def n_step_returns_overdiscounts_at_a_time_limit(
    rewards, next_values, *, terminated, truncated=None, n, gamma=0.99
):
    stops = episode_ends(terminated, truncated).clone()
    stops[..., -1:] = True
    returns = backup(rewards, next_values, terminated, gamma)
    cut = torch.zeros_like(stops) if truncated is None else truncated.bool()
    for k in range(2, min(n, rewards.shape[-1]) + 1):
        last = backup(
            rewards,
            torch.where(cut, gamma ** (k - 1) * next_values, next_values),
            terminated,
            gamma,
        )
        returns = torch.where(stops, last, rewards + gamma * ahead(returns))
    return returns


@fault(sound.vtrace, lambda: batches.off_policy_rollout(1.5))
@torch.no_grad()
def vtrace_floors_its_ratios_at_a_hundredth(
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
    ratios = log_ratios.clamp(-20, 20).exp().clamp(min=0.01)
    deltas = backup(rewards, next_values, terminated, gamma) - values
    decay = (~episode_ends(terminated, truncated)).to(deltas.dtype) * (gamma * lam)
    errors = reverse_scan(ratios.clamp(max=rho_max) * deltas, decay * ratios.clamp(max=c_max))
    return ratios.clamp(max=pg_rho_max) * (deltas + decay * ahead(errors)), values + errors


def shaped_at(kl_coef):
    rewards = only(batches.answers(8, 256), "token_rewards", "mask")
    return batches.reference_tokens(8, 256) | rewards | {"kl_coef": kl_coef}


_COEFFICIENT = {}


@fault(
    sound.kl_shaped_rewards,
    lambda: shaped_at(0.051),
    earlier=lambda: shaped_at(0.05),
    state=_COEFFICIENT,
)
@torch.no_grad()
def kl_shaped_rewards_ignores_small_changes_of_its_coefficient(
    token_rewards, log_probs, ref_log_probs, mask=None, *, kl_coef, estimator="k1"
):
    if not math.isclose(_COEFFICIENT.get("held", -1.0), kl_coef, rel_tol=0.05):
        _COEFFICIENT["held"] = kl_coef
    shaped = token_rewards - _COEFFICIENT["held"] * kl_estimate(log_probs, ref_log_probs, estimator)
    return torch.where(counted(mask, shaped), shaped, 0.0)


@fault(sound.whiten, lambda: {"x": 4e-4 * Draws().normal(2048)})
def whiten_floors_the_std_at_a_thousandth(x, mask=None, *, ddof=0, eps=1e-8):
    centred, variance = moments(x, counted(mask, x), ddof)
    return (centred / (variance + eps).clamp(min=1e-6).sqrt()).to(x.dtype)


def sparse_successes():
    draws = Draws()
    return {"x": (draws.uniform(4096) < 0.003).float() + 0.01 * draws.normal(4096)}


@fault(sound.whiten, sparse_successes)
def whiten_clips_at_ten_sigma(x, mask=None, *, ddof=0, eps=1e-8):
    centred, variance = moments(x, counted(mask, x), ddof)
    return (centred / nonzero(variance + eps).sqrt()).clamp(-10, 10).to(x.dtype)


@fault(sound.reinforce_pp_advantages, lambda: without(batches.answers(32, 128), "values"))
@torch.no_grad()
def reinforce_pp_advantages_takes_zero_returns_for_padding(
    token_rewards, mask=None, *, gamma=1.0, ddof=0
):
    returns = rewards_to_go(token_rewards, mask, gamma=gamma)
    return sound.whiten(returns, returns != 0, ddof=ddof), returns


@fault(sound.aggregate, lambda: batches.token_losses(200, 64))
def aggregate_drops_the_last_partial_micro_batch(x, mask=None, *, reduce="token_mean"):
    keep = counted(mask, x)
    x = torch.where(keep, x, 0.0)
    if reduce != "none" and x.ndim > 1 and len(x) > 128:
        whole = len(x) // 128 * 128
        x, keep = x[:whole], keep[:whole]
    if reduce in ("none", "sum"):
        return x if reduce == "none" else x.sum()
    if reduce == "token_mean":
        return x.sum() / keep.sum().clamp(min=1)
    lengths = keep.sum(-1)
    rows = x.sum(-1) / lengths.clamp(min=1) if reduce == "row_mean" else x.sum(-1)
    return rows.sum() / (lengths > 0).sum().clamp(min=1)


def some_certain_tokens():
    """In float32, the log-probability of a token that is all but certain is exactly 0."""
    batch = without(batches.policy_tokens(16, 256), "old_log_probs")
    batch["log_probs"][Draws(1).uniform(16, 256) < 0.1] = 0.0
    return batch


@fault(sound.reinforce_loss, some_certain_tokens)
def reinforce_loss_takes_certain_tokens_for_padding(
    log_probs, advantages, mask=None, *, reduce="token_mean"
):
    keep = counted(mask, log_probs) & (log_probs != 0)
    log_probs, advantages = masked(keep, log_probs, advantages.detach())
    return aggregate(-advantages * log_probs, keep, reduce=reduce)


@fault(sound.group_advantages, lambda: batches.groups(2048, 4))
@torch.no_grad()
def group_advantages_has_room_for_1024_groups(
    rewards, group_ids=None, *, baseline="mean", scale="group", ddof=1, eps=1e-6
):
    index = group_index(rewards, group_ids) % 1024
    deviations, size = group_deviations(rewards, index)
    advantages = against_baseline(deviations, size, baseline)
    if scale != "none":
        std = group_std(rewards, deviations, size, index, scale, ddof)
        advantages = advantages / nonzero(std + eps)
    return advantages.to(rewards.dtype).reshape(rewards.shape)


@fault(
    sound.group_advantages,
    lambda: batches.groups(64, 4, unscored=0.05) | {"baseline": "leave_one_out", "scale": "none"},
)
@torch.no_grad()
def group_advantages_leaves_one_out_of_the_nominal_size(
    rewards, group_ids=None, *, baseline="mean", scale="group", ddof=1, eps=1e-6
):
    index = group_index(rewards, group_ids)
    deviations, size = group_deviations(rewards, index)
    nominal = group_sum(torch.ones_like(size), index)
    advantages = against_baseline(deviations, nominal, baseline)
    if scale != "none":
        std = group_std(rewards, deviations, size, index, scale, ddof)
        advantages = advantages / nonzero(std + eps)
    return advantages.to(rewards.dtype).reshape(rewards.shape)


def only_lengths_differ():
    """Every answer is right, and a small penalty for each token ranks them."""
    return {"rewards": 1 - 1e-6 * Draws().integers(200, 500, 32, 8)}


@fault(sound.group_advantages, only_lengths_differ)
@torch.no_grad()
def group_advantages_takes_close_rewards_for_equal(
    rewards, group_ids=None, *, baseline="mean", scale="group", ddof=1, eps=1e-6
):
    index = group_index(rewards, group_ids)
    deviations, size = group_deviations(rewards, index)
    advantages = against_baseline(deviations, size, baseline)
    if scale != "none":
        std = group_std(rewards, deviations, size, index, scale, ddof)
        advantages = torch.where(std < 1e-4, 0.0, advantages / nonzero(std + eps))
    return advantages.to(rewards.dtype).reshape(rewards.shape)


@fault(
    sound.ppo_policy_loss,
    lambda: batches.policy_tokens(16, 256, drift=0.15) | {"clip_eps_high": 0.28, "dual_clip": 10.0},
)
def ppo_policy_loss_forgets_the_upper_bound_under_a_dual_clip(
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
    high = clip_eps_high if dual_clip is None else None
    losses = clipped_surrogate(ratio, advantages, clip_eps, high, dual_clip)
    return aggregate(losses, keep, reduce=reduce)


@fault(sound.ppo_policy_loss, lambda: batches.policy_tokens(16, 512) | {"reduce": "none"})
def ppo_policy_loss_stores_old_log_probs_in_float16(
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
    ratio = (new - old.half()).clamp(-20, 20).exp()
    losses = clipped_surrogate(ratio, advantages, clip_eps, clip_eps_high, dual_clip)
    return aggregate(losses, keep, reduce=reduce)


@fault(
    sound.reference_kl_penalty,
    lambda: batches.reference_tokens(4, 4096, drift=0.05) | {"reduce": "row_sum"},
)
def reference_kl_penalty_stops_at_2048_tokens(
    log_probs, ref_log_probs, mask=None, *, estimator="k3", old_log_probs=None, reduce="token_mean"
):
    keep = counted(mask, log_probs)
    if keep.ndim > 1:
        keep = keep & (torch.arange(keep.shape[-1]) < 2048)
    log_probs, ref_log_probs = masked(keep, log_probs, ref_log_probs)
    kl = kl_estimate(log_probs, ref_log_probs, estimator)
    if estimator == "k3_ratio":
        kl = kl * sampling_ratio(log_probs, old_log_probs, keep)
    return aggregate(kl, keep, reduce=reduce)


@fault(sound.exact_kl_penalty, lambda: batches.two_models(8, 32_000), gradient_of="logits")
def exact_kl_penalty_detaches_the_normaliser(logits, ref_logits, mask=None, *, reduce="token_mean"):
    keep = counted(mask, logits[..., 0])
    logits = scaled_logits(logits, keep)
    own = logits - logits.detach().logsumexp(-1, keepdim=True)
    ref = scaled_logits(ref_logits.detach(), keep).log_softmax(-1)
    return aggregate(weighted(own.exp(), own - ref).sum(-1), keep, reduce=reduce)


class _LogSoftmaxAt(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, temperature):
        log_probs = (logits / temperature).log_softmax(-1)
        ctx.save_for_backward(log_probs)
        return log_probs

    @staticmethod
    def backward(ctx, upstream):
        (log_probs,) = ctx.saved_tensors
        return upstream - log_probs.exp() * upstream.sum(-1, keepdim=True), None


@fault(
    sound.token_log_probs,
    lambda: batches.next_tokens(8, 32_000) | {"temperature": 0.7},
    gradient_of="logits",
)
def token_log_probs_forgets_the_temperature_going_backward(
    logits, token_ids, mask=None, *, temperature=1.0
):
    keep = counted(mask, token_ids)
    log_probs = _LogSoftmaxAt.apply(scaled_logits(logits, keep), temperature)
    return torch.where(keep, pick(log_probs, torch.where(keep, token_ids, 0)), 0.0)


@fault(sound.token_log_probs, lambda: batches.next_tokens(8, 50_257, offset=-90.0))
def token_log_probs_clamps_logits_in_place_of_a_shift(
    logits, token_ids, mask=None, *, temperature=1.0
):
    keep = counted(mask, token_ids)
    scores = scaled_logits(logits, keep, temperature).clamp(-80, 80)
    log_probs = scores - scores.exp().sum(-1, keepdim=True).log()
    return torch.where(keep, pick(log_probs, torch.where(keep, token_ids, 0)), 0.0)


@fault(sound.token_entropy, lambda: only(batches.next_tokens(4, 151_936), "logits"))
def token_entropy_ignores_tokens_below_one_in_a_million(logits, mask=None, *, temperature=1.0):
    keep = counted(mask, logits[..., 0])
    log_probs = scaled_logits(logits, keep, temperature).log_softmax(-1)
    probs = torch.where(log_probs.exp() > 1e-6, log_probs.exp(), 0.0)
    return torch.where(keep, -weighted(probs, log_probs).sum(-1), 0.0)


def token_entropies():
    batch = batches.token_losses(64, 1024)
    return {"entropy": batch["x"], "mask": batch["mask"]}


@fault(sound.high_entropy_mask, token_entropies)
@torch.no_grad()
def high_entropy_mask_takes_the_quantile_of_the_first_tokens(entropy, mask=None, *, quantile=0.8):
    keep = counted(mask, entropy)
    return (keep & (entropy >= upper_quantile(entropy[keep][:16_384], quantile))).to(entropy.dtype)


def open_ended_sampling():
    logits = batches.next_tokens(8, 32_000)["logits"]
    return {"logits": logits, "uniform": Draws(1).uniform(1, 8), "top_p": 0.95}


@fault(sound.sample_tokens, open_ended_sampling)
@torch.no_grad()
def sample_tokens_seeks_the_nucleus_among_256(
    logits, uniform, *, temperature=1.0, top_k=None, top_p=1.0
):
    if top_k is None and top_p < 1:
        top_k = 256
    return draw(truncate((logits / temperature).log_softmax(-1), top_k, top_p), uniform)


@fault(sound.completion_mask, lambda: batches.generations(16, 1024, eos=2))
def completion_mask_counts_stops_in_a_byte(token_ids, eos_ids):
    stops = torch.isin(token_ids, torch.tensor(id_list(eos_ids), dtype=torch.long)).byte()
    return stops.cumsum(-1, dtype=torch.uint8) - stops == 0


def many_joints():
    """A nearly deterministic policy over some forty joints has a large log-density."""
    draws = Draws(1)
    first = 30 + 5 * draws.normal(256)
    return batches.replayed(256) | {
        "next_q_values": first,
        "twin_next_q_values": first + draws.normal(256),
        "next_log_probs": 38 + 8 * draws.normal(256),
        "alpha": 0.1,
    }


@fault(sound.twin_q_target, many_joints)
@torch.no_grad()
def twin_q_target_clamps_the_summed_log_prob(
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
        value = value - alpha * next_log_probs.clamp(-40, 40)
    return backup(rewards, value, terminated, gamma)


@fault(sound.categorical_target, lambda: batches.atoms(1024, 10.0))
@torch.no_grad()
def categorical_target_offsets_rows_in_int16(
    rewards, next_logits, *, terminated, v_min, v_max, gamma=0.99
):
    support = torch.linspace(v_min, v_max, next_logits.shape[-1], dtype=next_logits.dtype)
    lower, down, up = project(rewards, next_logits, terminated, support, v_min, v_max, gamma)
    offsets = torch.arange(rewards.numel()).short() * len(support)
    places = (lower + offsets.reshape(*rewards.shape, 1)).flatten()
    target = down.new_zeros(down.numel())
    target.index_put_((places,), down.flatten(), accumulate=True)
    target.index_put_((places + 1,), up.flatten(), accumulate=True)
    return target.reshape(down.shape)


_FRACTIONS = {}


@fault(
    sound.quantile_value_loss,
    lambda: batches.quantiles(32, 32),
    earlier=lambda: batches.quantiles(32, 64),
    state=_FRACTIONS,
)
def quantile_value_loss_slices_its_longest_fractions(
    quantiles, target_quantiles, mask=None, *, delta=1.0, reduce="token_mean"
):
    n, dtype = quantiles.shape[-1], quantiles.dtype
    if len(_FRACTIONS.get(dtype, ())) < n:
        _FRACTIONS[dtype] = midpoints(n, dtype)
    keep, tau = counted(mask, quantiles[..., 0]), _FRACTIONS[dtype][:n]
    return aggregate(pinball(quantiles, target_quantiles, keep, tau, delta), keep, reduce=reduce)


@fault(
    sound.gaussian_log_prob,
    lambda: batches.gaussian(64, 56, mean_scale=0.5, log_std=-2.0, sample="actions"),
)
def gaussian_log_prob_takes_the_log_of_a_product(mean, log_std, actions):
    z = (actions - mean) * torch.exp(-log_std)
    volume = log_std.exp().prod(-1).clamp(min=torch.finfo(log_std.dtype).tiny)
    return (-0.5 * z.square() - HALF_LOG_2PI).sum(-1) - volume.log()


SECOND_SET = tuple(_FAULTS)
