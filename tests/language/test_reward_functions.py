"""A user's reward functions, async ones among them, and a reward model."""

import asyncio
import sys

import pytest
import torch
import transformers
from chat_models import CASES, saying, write_chat_model

import rlnn_torch
from rlnn_core import GRPOConfig, RewardError
from rlnn_core.language.data.task import Task
from rlnn_core.language.rewards.functions import Sample, TrainerState

ROWS = [{"prompt": f"p{n}", "answer": n, "Test Cases": n, "maxScore": 2 * n} for n in range(3)]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


def scorer(*rewards, rows=ROWS):
    task = Task.read(GRPOConfig(), rows, rows, rewards)
    samples = [Sample(example, f"reply {n}", [n]) for n, example in enumerate(task.train)]
    return lambda: task.rewards(samples, TrainerState(0, 1)).totals.tolist()


def test_a_semaphore_lasts_from_update_to_update_and_inside_a_running_loop():
    gate = asyncio.Semaphore(1)

    async def one():
        async with gate:
            await asyncio.sleep(0.001)
            return 1.0

    async def judge(completions):
        return await asyncio.gather(*(one() for _ in completions))

    async def as_in_a_notebook():
        return score()

    score = scorer(judge)
    assert score() == score() == asyncio.run(as_in_a_notebook()) == [1, 1, 1]


def test_async_rewards_run_side_by_side():
    both = asyncio.Barrier(2)

    class Judge:
        async def __call__(self, completions):
            await asyncio.wait_for(both.wait(), 10)
            return [1] * len(completions)

    assert scorer(Judge(), lambda completions: Judge()(completions))() == [2, 2, 2]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_failing_judge_is_called_once_and_its_own_error_is_reported(is_async):
    calls = []

    def judge(completions):
        calls.append(len(completions))
        raise ConnectionError(f"quota spent on call {len(calls)}")

    async def remote(completions):
        return judge(completions)

    async def endless(completions):
        await asyncio.Event().wait()

    with pytest.raises(RewardError, match=r"quota spent on call 1.*functions\.py, line") as caught:
        scorer(endless, remote if is_async else judge)()
    assert calls == [3]
    assert isinstance(caught.value.__cause__, ConnectionError)


def test_the_loop_outlives_a_reward_that_exits():
    async def leaves(completions):
        sys.exit(3)

    async def stays(completions):
        return [1] * 3

    with pytest.raises(SystemExit):
        scorer(leaves)()
    assert scorer(stays)() == [1, 1, 1]


def test_columns_come_under_both_spellings():
    def both(maxScore, **columns):
        assert columns["Test Cases"] == columns["test_cases"] == [0, 1, 2]
        assert columns["maxscore"] == maxScore
        return maxScore

    assert scorer(both)() == [0, 2, 4]


def test_a_needed_column_that_is_always_empty_is_reported(caplog):
    def routed(completions, data_source, **columns): ...

    row = CASES["B49"]["inputs"]["row"]
    scorer(routed, rows=[row, {**row, "prompt": "b", "data_source": "gsm8k"}])
    assert "data_source" not in caplog.text
    scorer(routed, rows=[row])
    assert "routed needs the column 'data_source', which is empty in every row" in caplog.text


def test_what_a_reward_logs_is_in_the_record_of_its_update(chat_model):
    def noting(completions, trainer_state, log_metric, log_extra):
        for value in (1, 2, float("nan")):
            log_metric("parsed", value + trainer_state.global_step)
        log_metric("loss", 99)
        log_extra("said", completions)
        return [0] * len(completions)

    agent = saying(rlnn_torch, chat_model, "hi", ROWS, [noting])
    first, _, second = agent.step(), agent.evaluate(), agent.step()
    assert (first["parsed"], second["parsed"]) == (1.5, 2.5)
    assert (first["loss"], first["logged/loss"]) == (0, 99)
    assert first["extra/said"] == ["hi"] * 8
    assert set(second["extra/said"]) == {"hi"}


@pytest.mark.slow_on("jax")
def test_a_reward_model_is_read_before_its_pad_in_the_set_dtype(rl, chat_model, tmp_path):
    folder = write_chat_model(tmp_path, classifier=True)
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(
        CASES["B72"]["inputs"]["conversation"], add_special_tokens=False
    )
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    expected = judge(torch.tensor([ids])).logits.item()

    def reward(prompt, reply="fine", **settings):
        rows = [{"prompt": prompt, "continue_final_message": reply != "fine"}]
        agent = saying(rl, chat_model, reply, rows, None, reward_model=str(folder), **settings)
        return agent.step()["reward_mean"]

    begun = [{"role": "user", "content": "Sum 1?"}, {"role": "assistant", "content": "fi"}]
    rendered = "<|bos|><|start|>user\nSum 1?<|end|><|start|>assistant\n"
    exact = [reward("Sum 1?"), reward(begun, "ne"), reward(rendered)]
    assert exact == pytest.approx([expected] * 3, abs=1e-5)
    assert 1e-5 < abs(reward("Sum 1?", dtype="bfloat16") - expected) < 0.1
