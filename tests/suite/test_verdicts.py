"""What fails, what only warns, and how a report tells it."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import textbook
import torch

import rlnn_torch as rl
from rlnn_conformance import check_function


def check(fn, spec, **options):
    return check_function(fn, spec, **{"engine": "torch", "examples": 4, **options})


def promises(results):
    return {result.check.partition(".")[2] for result in results}


def test_a_plain_ppo_loss_with_metrics_passes_unwrapped():
    report = check(textbook.ppo_loss, "ppo_policy_loss")
    assert report.ok, report
    assert promises(report.warnings) >= {
        "constants_get_no_gradient",
        "huge_log_ratios",
        "masked_values_change_nothing",
    }
    assert len(report.findings) < len(report.warnings)


def test_a_warning_fails_under_strict_and_satisfies_an_expected_failure():
    options = {"select": "constants_get_no_gradient"}
    assert check(textbook.ppo_loss, "ppo_policy_loss", strict=True, **options).failures
    excuses = {"constants_get_no_gradient": "the caller detaches"}
    report = check(textbook.ppo_loss, "ppo_policy_loss", expected_failures=excuses, **options)
    assert (report.ok, report.results[0].status) == (True, "expected failure")


def detached_ratio(logp, old_logp, adv, mask):
    return textbook.masked_mean(textbook.clipped((logp - old_logp).exp(), adv, 0.2), mask).detach()


def unguarded_mean(x, mask):
    return (x * mask).sum() / mask.sum()


def overwrites(logits, labels, temperature=1.0):
    return logits.div_(temperature).log_softmax(-1).gather(-1, labels[..., None])[..., 0]


def plain_entropy(logits):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


@pytest.mark.parametrize(
    ("fn", "spec", "words"),
    [
        (detached_ratio, "ppo_policy_loss", "gradient"),
        (lambda x, mask: x.sum() / mask.sum().clamp(min=1), "aggregate", "is wrong"),
        (unguarded_mean, "aggregate", "NaN or inf for an empty mask"),
        (overwrites, "token_log_probs", "writes to an input"),
        (plain_entropy, "token_entropy", "NaN or inf for a logit of −inf"),
    ],
)
@pytest.mark.slow
def test_one_fault_is_one_finding(fn, spec, words):
    report = check(fn, spec)
    (fault,) = (each.result for each in report.findings if each.result.status == "failed")
    assert words in fault.headline
    assert str(report).index(fault.headline) < str(report).index("Promise:")


def test_an_empty_mask_can_be_declared_impossible():
    assert "nonempty_mask" in str(check(unguarded_mean, "aggregate"))
    assert check(unguarded_mean, "aggregate", convention="nonempty_mask").ok


def refusing(x, mask):
    if mask.sum() < 2:
        raise ValueError("too few values to whiten")
    return rl.whiten(x, mask)


def test_refusing_a_degenerate_batch_is_a_warning():
    report = check(refusing, "whiten")
    assert report.ok, report
    assert any("refuses a degenerate batch" in each.headline for each in report.warnings)
    assert not check(refusing, "whiten", strict=True, select="a_count_of_one").ok


def test_a_refusal_hides_no_fault_and_excuses_no_ordinary_batch():
    def fussy(x, mask):
        if (x < 0).any():
            raise ValueError("x must be positive")
        return rl.whiten(x, mask)

    assert not check(lambda x, mask: 2 * refusing(x, mask), "whiten", select="values*").ok
    assert not check(fussy, "whiten", select="values*").ok


def test_an_exception_is_shown_with_the_users_own_line():
    def mistyped(x, mask):
        return textbook.masked_mean(x, mask.flatten())

    report = check(mistyped, "aggregate")
    failures = [each for each in report.findings if each.result.status == "failed"]
    assert len(failures) == 1 < len(report.failures)
    assert "textbook.py:7, in masked_mean" in failures[0].result.headline
    assert "return (x * mask).sum()" in failures[0].result.message


def numpy_gae(rews, vals, dones, last_val, gamma=0.99, lam=0.95):
    deltas = rews + gamma * np.append(vals[1:], last_val) * (1 - dones) - vals
    advantages, carried = np.zeros(len(rews)), 0.0
    for t in reversed(range(len(rews))):
        advantages[t] = carried = float(deltas[t]) + gamma * lam * (1 - dones[t]) * carried
    return advantages, advantages + vals


def jax_value_loss(vpred, returns, row_mask):
    errors = jnp.where(row_mask, vpred - returns, 0)
    return {"loss": 0.5 * jnp.sum(errors**2) / jnp.maximum(row_mask.sum(), 1), "worst": errors}


@pytest.mark.parametrize(
    ("fn", "spec", "engine", "note"),
    [
        (textbook.gae, "gae", "torch", "only the last of each row"),
        (numpy_gae, "gae", "numpy", "once for each row"),
        (jax_value_loss, "squared_value_loss", "jax", "Its row_mask was given rlnn's mask"),
    ],
)
def test_no_wrapping_is_needed(fn, spec, engine, note):
    report = check(fn, spec, engine=engine, examples=2, select="*_match_oracle")
    assert report.ok, report
    assert note in str(report)


def test_a_last_value_that_is_ignored_fails():
    def forgetful(rewards, values, dones, last_value):
        return textbook.gae(rewards, values, dones, 0 * last_value)

    assert not check(forgetful, "gae", select="values*").ok


def by_default(x, how="mean"):
    return getattr(x, how)()


def by_annotation(x, how: str):
    return getattr(x, how)()


def by_use(x, how):
    return x.mean() if how == "mean" else x.sum()


def test_an_array_is_never_guessed_into_a_string():
    assert "It takes no mask" in str(check(by_default, "aggregate", select="values*"))
    for fn in (by_annotation, by_use):
        with pytest.raises(rl.RlnnError, match="nothing matches how"):
            check(fn, "aggregate")


def test_a_report_states_the_range_that_it_tested():
    seen = []

    def spy(x):
        seen.append(x.clone())  # The check fills some arrays again.
        return x.mean()

    report = check(spy, "aggregate", select="values_match_oracle")
    tested, largest = report.tested, max(seen, key=torch.numel)
    assert tested.largest_shape == largest.shape
    assert tested.magnitudes[1] == max(x.abs().max() for x in seen)
    assert f"Tested on {tested.examples} examples" in str(report).split("\n\n")[0]
    assert json.loads(report.to_json())["tested"]["longest_axis"] == max(largest.shape)


def test_results_stream_and_claim_nothing_until_the_end():
    seen = []
    report = check(rl.aggregate, "aggregate", select="*count*", watch=seen.append)
    assert [len(each.results) for each in seen] == list(range(1, len(report.results) + 1))
    assert {(each.ok, each.level) for each in seen} == {(False, None)}
    assert report.ok
    assert f"Only {len(seen)} of {report.available} checks were selected" in str(report)
