import json
import warnings

import numpy as np
import pytest
from folders import CASES_FOLDER
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

import rlnn_core
from rlnn_core import ConfigError, MemoryReward, MemoryRewardConfig, TensorData

RECORDED = json.loads((CASES_FOLDER / "mrl_rewards.json").read_text())
TEXTS = ("generated", "reference", "saved_data", "prev_data")
DERIVED = "derived_rewards_with_running_mean_factor"


def text(*ids, mask=None):
    return np.array([ids]), np.array([mask or [1] * len(ids)])


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["name"])
@pytest.mark.slow_on("jax")
def test_recorded_rewards(case, native, host):
    reward = MemoryReward(native(RECORDED["embedding"]), MemoryRewardConfig(**case["options"]))
    for call in case["calls"]:
        if call["reset_running_mean_before"]:
            reward.reset_running_mean()
        texts = [call[k] and {name: native(x) for name, x in call[k].items()} for k in TEXTS]
        terms = reward.terms(*texts, mode=call["mode"], running_mean=reward.running_mean)
        got = {"rewards": reward(*texts, mode=call["mode"]), "bleu_term": terms.bleu}
        got |= {"len_term": terms.length, "running_mean_after": reward.running_mean}
        got |= {} if DERIVED in call else {"cos_term": terms.cosine}
        expected = {**call["expected"], "rewards": call.get(DERIVED, call["expected"]["rewards"])}
        for name in got.keys() & expected.keys():
            np.testing.assert_allclose(host(got[name]), expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("weights", [(1.0,), (0.5, 0.5), (0.1, 0.2, 0.3, 0.4)])
def test_bleu_is_nltks(weights, smooth):
    rng = np.random.default_rng(0)
    own, theirs = rng.integers(0, 4, (300, 9)), rng.integers(0, 5, (300, 7))
    masks = [rng.random(x.shape) < rng.random((300, 1)) for x in (own, theirs)]
    method = SmoothingFunction().method4 if smooth else None
    with warnings.catch_warnings(action="ignore"):
        expected = [
            sentence_bleu([list(r[kept])], list(h[counted]), weights, method)
            for h, r, counted, kept in zip(own, theirs, *masks, strict=True)
        ]
    got = rlnn_core.bleu(own, theirs, *masks, weights=weights, smooth=smooth)
    assert len(set(expected)) > 20
    np.testing.assert_allclose(got, expected, atol=1e-6)


def test_a_perfect_answer_scores_one_with_the_running_mean():
    same = text(1, 2, 3)
    assert MemoryReward(np.eye(4))(same, same, same, same) == pytest.approx([1.0])


def test_factors_sum_to_one_within_rounding():
    config = {"reward_len": True, "target_len_as_ref": True, "neg_reward_len": True}
    config = MemoryRewardConfig(bleu_factor=0.6, cos_factor=0.3, len_factor=0.1, **config)
    empty = np.array([[1, 2]]), np.zeros((1, 2))
    assert MemoryReward(np.eye(4), config)(empty, empty, empty) == pytest.approx([0.1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bleu_factor": 0.6}, r"bleu_factor \+ cos_factor is 1.1"),
        ({"neg_cos_ref_factor": 0.9}, "neg_cos_ref_factor"),
        ({"multi_cos_running_mean_factor": 0.5}, "multi_cos"),
        ({"reward_len": True}, "len_factor"),
        ({"reward_len": True, "len_factor": 0.0}, "max_rewarded_len"),
        ({"bleu_ref_weights": ()}, "bleu_ref_weights"),
    ],
)
def test_bad_factors_are_refused_at_once(options, message):
    with pytest.raises(ConfigError, match=message):
        MemoryRewardConfig(**options)


def test_tokens_are_chosen_by_mask_and_smoothing_is_a_setting():
    whole, gapped = text(1, 2, 3), text(1, 0, 2, 3, mask=[1.0, 0.0, 1.0, 1.0])
    assert MemoryReward(np.eye(4))(gapped, whole, whole) == pytest.approx([1.0])
    plain, smooth = (
        MemoryReward(np.eye(4), MemoryRewardConfig(smooth_bleu=x)).terms(
            text(3, 2, 1), whole, whole
        )
        for x in (None, True)
    )
    assert (plain.bleu, smooth.bleu) == pytest.approx((0, (np.log(3) / 20) ** 0.5))


def test_an_embedding_function_and_tensor_data_give_the_same(capsys):
    table, texts = np.random.default_rng(0).random((4, 3)), [text(1, 2), text(1, 3), text(2, 2)]
    expected = MemoryReward(table)(*texts)
    assert MemoryReward(table.__getitem__)(*texts) == pytest.approx(expected)
    talking = MemoryReward(TensorData(table), MemoryRewardConfig(debug_mode=2))
    assert talking(*(tuple(map(TensorData, x)) for x in texts)).numpy() == pytest.approx(expected)
    assert "lengths [2.]" in capsys.readouterr().out


def test_the_running_mean_is_carried_by_hand_under_a_compiler(rl, native, host):
    reward, (ids, mask) = MemoryReward(native(np.eye(4))), map(native, text(1, 2, 3))

    def pure(ids, mask):
        return [reward.terms(*[(ids, mask)] * 4).running_mean]

    (mean,) = rl.ENGINE.compile(pure, generate_code=False)(ids, mask)
    np.testing.assert_allclose(host(mean), [[0, 1 / 3, 1 / 3, 1 / 3]])
    with pytest.raises(Exception, match="freeze the running mean"):
        rl.ENGINE.compile(lambda *x: [reward(*[x] * 4)], generate_code=False)(ids, mask)


def test_bad_calls_name_their_argument():
    reward, one = MemoryReward(np.eye(4)), text(1, 2)
    two = tuple(np.concatenate([x, x]) for x in one)
    with pytest.raises(rlnn_core.ShapeError, match="reference has shape"):
        reward(one, two, one)
    with pytest.raises(rlnn_core.ArgumentValueError, match="did you mean 'negative'"):
        reward(one, one, one, mode="negativ")
    assert np.isnan(reward(text(1, 9), one, one))
    reward(one, one, one, one)
    with pytest.raises(rlnn_core.ShapeError, match=r"running_mean.*reset it"):
        reward(two, two, two, two)
