"""Columns that the prompt leaves out, and answers that no reply can equal."""

import json

import pytest

from rlnn_core import DataError, GRPOConfig
from rlnn_core.language.data.examples import read_examples
from rlnn_core.language.data.task import Task

CONFIG = GRPOConfig()
TABLE = {"target": 14, "numbers": [9, 8, 3]}


def read(row, prompt_column=None):
    return read_examples([row], "data", prompt_column, None)[0]


def two(**columns):
    return [{"prompt": prompt, **columns} for prompt in "xy"]


@pytest.mark.parametrize(
    ("row", "joined", "prompt"),
    [
        ({"Body": "5 jars.", "Question": "How many?"}, "body+question", "5 jars.\n\nHow many?"),
        ({"prompt": "Translate:", "input": "cat"}, "prompt+input", "Translate:\n\ncat"),
        ({"question": "Who?", "story": "Ann ran."}, "story+question", "Ann ran.\n\nWho?"),
        ({"question": "Pick.", "choices": ["up", "in"]}, "question+choices", "Pick.\n\nup\nin"),
        ({"question": "Pick.", "A": 3, "B": 0}, "question+a+b", "Pick.\n\n3\n\n0"),
        (
            {"prompt": "Hi", "system": "Be brief."},
            "system+prompt",
            [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
        ),
    ],
)
def test_a_column_left_out_of_the_prompt_is_named_with_the_way_to_join_it(
    row, joined, prompt, caplog
):
    """F3 and F8."""
    read({**row, "answer": 8})
    assert caplog.text.strip().endswith(f"prompt_column={joined}")
    caplog.clear()
    assert (read({**row, "answer": 8}, joined).prompt, caplog.text) == (prompt, "")


def test_a_column_is_reported_though_only_a_later_row_has_it(caplog):
    read_examples([*two(input=""), {"prompt": "z", "input": "cat"}], "data", None, None)
    assert "without input" in caplog.text


def test_columns_that_the_model_does_not_need_are_not_reported(caplog):
    known = {"unique_id": "a/7", "subject": "Algebra", "solution": "So 5.", "year": "2021"}
    read({"prompt": "Add 2 and 3.", "answer": 5, "nums": [2, 3], "input": " ", **known})
    read({"instruction": "Translate:", "input": "cat", "output": "gato"})
    assert caplog.text == ""


def test_tools_that_a_template_cannot_take_are_reported(caplog):
    assert read({"prompt": "x", "tools": "hammer"}).columns["tools"] == "hammer"
    assert "row 1: tools is not a list of JSON schemas" in caplog.text


@pytest.mark.parametrize(
    "columns",
    [
        {"reward_model": {"ground_truth": TABLE}},
        {"reward_model": json.dumps({"ground_truth": TABLE})},
        {"reward_model": {"ground_truth": ["Paris", "Lutetia"]}},
        {"answer": TABLE},
        {"answer": [TABLE]},
    ],
)
def test_an_answer_that_is_a_table_needs_a_reward_function(columns):
    """F1."""
    with pytest.raises(DataError, match=r"row \d: the answer is a table.*reward function"):
        Task.read(CONFIG, two(**columns))
    with pytest.raises(DataError, match=r"row \d: .*answer"):
        Task.read(CONFIG, two(**columns), rewards=["exact_match"])
    task = Task.read(CONFIG, two(**columns), rewards=[lambda **_: [0.0]])
    assert columns.items() <= task.train[0].columns.items()


@pytest.mark.parametrize(
    ("answer", "warns"),
    [(json.dumps(TABLE), True), (str(TABLE), True), ("['a', 'b']", True), ("[1, 2]", False)],
)
def test_an_answer_that_spells_a_table_is_reported(answer, warns, caplog):
    Task.read(CONFIG, two(answer=answer), rewards=["exact_match"])
    assert ("2 answers spell a table or a list" in caplog.text) == warns


@pytest.mark.parametrize(
    "columns",
    [
        {"reward_model": "{'style': 'rule', 'ground_truth': '14'}"},
        {"final_answer": ["14"]},
        {"completion": [{"role": "assistant", "content": "14"}]},
    ],
)
def test_a_single_answer_is_taken_from_its_wrapper(columns):
    assert read({"prompt": "x", **columns}).answer == "14"


def test_a_repeated_prompt_with_another_answer_is_reported(caplog):
    Task.read(CONFIG, two(answer=1) + two(answer=1)[:1] + two(answer=2)[1:])
    assert "1 of those have another answer" in caplog.text


@pytest.mark.parametrize(("ending", "warns"), [("", True), ("#### Paris", False)])
def test_answers_in_prose_are_reported(ending, warns, caplog):
    Task.read(CONFIG, two(answer="It goes on and on. " * 4 + ending), rewards=["exact_match"])
    assert ("2 answers are long texts" in caplog.text) == warns
