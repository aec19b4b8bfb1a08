"""Answers and rewards."""

from dataclasses import replace

import numpy as np
import pytest

from rlnn_core import GRPOConfig, RewardError, RlnnError
from rlnn_core.language.data.task import Task
from rlnn_core.language.rewards import answers
from rlnn_core.language.rewards.functions import Sample, TrainerState

CONFIG = GRPOConfig()


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("12 + 5 = 17.", "17", True),
        ("17, not 18", "17", False),
        ("It costs $1,234.50 in all", "She pays 2 * 3.\n#### 1234.5", True),
        ("1,2,3", "3", False),
        ("10-5", "5", False),
        ("so x = -5", "5", False),
        ("so x = −5", "-5", True),
        ("<answer>18</answer> as 9 * 2", "18.0", True),
        (r"\boxed{\frac{1}{2}} of 8", ".5", True),
        (r"\boxed{70,\!000}", "70000", True),
        (r"\boxed{x = 2\frac{1}{2}}", "2.5", True),
        (r"\boxed{18 \text{ cm}^2}", "18", True),
        (r"\boxed{\frac{-1}{2}}", "-0.5", True),
        (r"\boxed{3\sqrt{2}}", "2", False),
        ("#### 18\n\nQuestion 2: Tom has 5", "18", True),
        ("It is 18.\n#### Conclusion\nDone", "18", True),
        ("about 1e3", "1,000", True),
        ("9" * 5000, "9", False),
        ("no idea", "0", False),
    ],
    ids=lambda x: str(x)[:20],
)
def test_numeric_answers(reply, answer, right):
    assert answers.same_number(reply, answer) is right


def test_exact_answers_compare_as_integers_or_as_trimmed_text():
    assert answers.same_text(" Paris\n", "Paris")
    assert answers.same_text("<answer> 007 </answer>", "#### 7")
    assert not answers.same_text("paris", "Paris")
    assert not answers.same_text("7.0", "7")


ROWS = [{"prompt": f"p{n}", "answer": n, "Level": n * 10} for n in range(4)]


def score(rewards, texts=("0", "x", "<think>a</think> <answer>2</answer>"), rows=ROWS, **settings):
    task = Task.read(replace(CONFIG, **settings), rows, rows, rewards)
    samples = [Sample(task.train[n], text, [n]) for n, text in enumerate(texts)]
    return task.rewards(samples, TrainerState(5, 9))


def test_rewards_are_weighted_and_none_is_unscored():
    def partly(level, **_):
        return [None, *level[1:]]

    assert score(["numeric", "format", partly], reward_weights=(1, 2, 0.5)).totals.tolist() == [
        1,
        5,
        13,
    ]
    scored = score([partly])
    assert np.isnan(scored.totals[0])
    assert scored.metrics() == {"reward_mean": 15, "reward_std": 5, "unscored": 1}


def test_a_function_is_called_as_trl_calls_it():
    seen = {}

    async def spy(**given):
        seen.update(given)
        return [0]

    chat = [{"role": "user", "content": "hi"}]
    score([spy], ["yo"], [{"prompt": chat, "solution": "1"}])
    assert seen["completions"] == [[{"role": "assistant", "content": "yo"}]]
    assert (seen["prompts"], seen["completion_ids"], seen["solution"]) == ([chat], [[0]], ["1"])
    assert seen["trainer_state"].global_step == 5


def fragile(completions, **_):
    return [float(text[0]) for text in completions]


@pytest.mark.parametrize(
    ("reward", "words"),
    [
        (f"{__name__}:fragile", "reward fragile raised ValueError.* completion 'x' of data, row 2"),
        (lambda completions: 1.0, "must return 3 scores"),
        (lambda completions: [0, np.inf, 0], "finite number or None, got inf for .* row 2"),
        (lambda completions: completions, "got '0'"),
    ],
)
def test_a_bad_reward_names_itself_and_the_sample(reward, words):
    with pytest.raises(RewardError, match=words):
        score([reward])


@pytest.mark.parametrize(
    ("rewards", "rows", "settings", "words"),
    [
        (["numric"], ROWS, {}, "did you mean 'numeric'"),
        ([lambda levle: []], ROWS, {}, "needs a column 'levle'.*did you mean 'level'"),
        (["format"], ROWS, {"reward_weights": (1, 2)}, "reward_weights has 2"),
        (None, [*ROWS, {"prompt": "x"}], {}, "row 5: there is no answer"),
        (None, [{"prompt": "x", "answer": "1,5"}], {}, "row 1: the answer '1,5' is not a number"),
        (None, [{"prompt": "x", "answr": 1}], {}, "no column of answers among prompt, answr"),
    ],
)
def test_rewards_are_checked_against_the_data_first(rewards, rows, settings, words):
    with pytest.raises(RlnnError, match=words):
        score(rewards, rows=rows, **settings)


def test_answers_in_words_are_matched_exactly():
    assert score(None, ["Paris"], [{"prompt": "x", "answer": "Paris"}]).parts == {"exact_match": 1}
