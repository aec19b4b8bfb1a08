"""Chats in data files: their fields, their tools, and how they end."""

import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from rlnn_core import DataError
from rlnn_core.language.data.examples import read_examples

USER = {"role": "user", "content": "Find 1."}
TOOLS = [{"type": "function", "function": {"name": "lookup", "parameters": {"key": "text"}}}]


def read(rows):
    return read_examples(rows, "data", None, None)


def said(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(**arguments):
    return {"type": "function", "function": {"name": "lookup", "arguments": arguments}}


def test_every_field_of_a_message_is_kept():
    """B67."""
    chat = [
        {**USER, "name": "Ann", "cacheControl": 1},
        said("", tool_calls=[call(key="k", unit=None)], reasoning_content="Look."),
        {"role": "tool", "content": [{"type": "text", "text": "8"}], "tool_call_id": "c1"},
    ]
    assert [x.prompt for x in read([{"prompt": chat}, {"prompt": json.dumps(chat)}])] == [chat] * 2


def test_nulls_that_parquet_fills_in_are_dropped(tmp_path):
    result = {"role": "tool", "content": "8"}
    rows = [
        {"prompt": [USER, said("", tool_calls=[call(**{name: 1})]), result], "tools": [{name: 1}]}
        for name in "ab"
    ]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    found = read(tmp_path / "a.parquet")
    assert [{"prompt": x.prompt, **x.template_arguments} for x in found] == rows


def test_sharegpt_calls_become_tool_messages():
    turns = [
        {"from": "human", "value": "Find 1."},
        {"from": "function_call", "value": json.dumps(call(key="k")["function"])},
        {"from": "observation", "value": "8"},
        {"from": "gpt", "value": "It is 8."},
    ]
    (found,) = read([{"conversations": turns, "Tools": json.dumps(TOOLS)}])
    tool = {"role": "tool", "content": "8"}
    assert found.prompt == [USER, said("", tool_calls=[call(key="k")]), tool]
    assert (found.answer, found.columns["tools"]) == ("It is 8.", TOOLS)
    assert found.spellings == {"conversations": "conversations", "tools": "Tools"}


def test_keys_differ_only_by_what_reaches_the_template():
    same = [{}, {"tools": "[]"}, {"tools": None, "chat_template_kwargs": ""}, {"tools": "hammer"}]
    other = [{"tools": TOOLS}, {"chat_template_kwargs": '{"enable_thinking": false}'}]
    keys = [x.key for x in read([{"prompt": [USER], **extra} for extra in same + other])]
    assert set(keys[:4]) == {'[{"content": "Find 1.", "role": "user"}]'}
    assert len(set(keys)) == 3


@pytest.mark.parametrize(
    ("endings", "kept"),
    [
        ([("<think>", "8")], [True]),
        ([("The answer is", "8"), ("Take 18 and", "8")], [True, True]),
        ([("Step 1:", "1"), ("Step 1:", "2"), ("Step 1:", "3")], [True] * 3),
        ([("8", "8")], [False]),
        ([("It goes on and on. " * 20 + "That is all.", "yes")], [False]),
        ([("So she has 1,200 eggs.", "600 * 2\n#### 1200")], [False]),
        ([(r"So \boxed{0.5}.", "1/2")], [False]),
        ([("That makes 8.", "8.0"), ("That makes nine.", "9")], [False, False]),
        ([("First,", "1"), ("Well,", "2"), ("It is Paris!", "paris")], [True, True, False]),
    ],
)
def test_a_last_message_is_kept_only_if_it_gives_nothing_away(endings, kept, caplog):
    found = read([{"messages": [USER, said(text)], "answer": answer} for text, answer in endings])
    assert [len(x.prompt) == 2 for x in found] == kept
    assert [x.answer for x in found] == [answer for _, answer in endings]
    assert ("kept for the model" in caplog.text) == any(kept)
    assert ("taken off as a finished reply" in caplog.text) != all(kept)


def test_a_column_decides_whether_the_last_message_is_continued():
    rows = [
        {"messages": [USER, said("8")], "continue_final_message": "TRUE"},
        {"messages": [USER, said("Well,")], "answer": 8, "continue_final_message": False},
    ]
    assert [(len(x.prompt), x.answer) for x in read(rows)] == [(2, None), (1, "8")]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "part that is not text"),
        ({"prompt": "x", "tools": '[{"name": "a"'}, "tools starts as JSON"),
        ({"prompt": [USER, said("x")], "continue_final_message": "maybe"}, "true or false"),
    ],
)
def test_a_bad_chat_is_named_with_its_row(row, words):
    with pytest.raises(DataError, match=f"data, row 1: .*{words}"):
        read([row])
