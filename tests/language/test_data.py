"""Data files."""

import json
import os
from dataclasses import replace

import pyarrow as pa
import pytest
from pyarrow import parquet

from rlnn_core import DataError, GRPOConfig
from rlnn_core.language.data import tables
from rlnn_core.language.data.examples import read_examples
from rlnn_core.language.data.task import Task

CLEAN = [('Say "2",\nplease; é', "2"), ("3 + 4\u2028?", "7")]
RECORDS = [{"question": prompt, "answer": answer} for prompt, answer in CLEAN]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in RECORDS)
CSV = 'question,answer\n"Say ""2"",\nplease; é",2\n3 + 4\u2028?,7\n'
CONFIG = GRPOConfig()


def read(tmp_path, name, content, **columns):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    found = read_examples(path, "data", columns.get("prompt"), columns.get("answer"))
    return [(example.prompt, example.answer) for example in found]


FILES = {
    "a.jsonl": JSONL,
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n  \n"),
    "upper.JSONL": JSONL.replace("question", "Question ").replace('"answer": "7"', '"ANSWER": 7'),
    "a.json": json.dumps(RECORDS, indent=2),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({key: [row[key] for row in RECORDS] for key in RECORDS[0]}),
    "pandas.json": json.dumps(
        {key: dict(enumerate(row[key] for row in RECORDS)) for key in RECORDS[0]}
    ),
    "a.csv": CSV,
    "semicolons.csv": 'Problem; Solution;\n"Say ""2"",\nplease; é";2;\n;;\n3 + 4\u2028?;7;\n',
    "tabs.tsv": '\tprompt\tground truth\n0\t"Say ""2"",\nplease; é"\t2\n1\t3 + 4\u2028?\t7',
    "titled.csv": "Question\nMy sums,\n\n" + CSV,
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_files_as_people_save_them(tmp_path, name, encoding, ending):
    assert read(tmp_path, name, FILES[name].replace("\n", ending).encode(encoding)) == CLEAN


def test_chats_in_the_usual_layouts(tmp_path):
    chat = [{"role": "user", "content": "1 + 1"}]
    table = pa.Table.from_pylist([{"prompt": chat, "reward_model": {"ground_truth": "2"}}])
    parquet.write_table(table, tmp_path / "verl.parquet")
    turns = [{"from": "human", "value": "1 + 1"}, {"from": "gpt", "value": "2"}]
    for name, content in {
        "a.parquet": (tmp_path / "verl.parquet").read_bytes(),
        "a.jsonl": json.dumps({"messages": [*chat, {"role": "assistant", "content": "2"}]}),
        "pandas.csv": f'prompt,answer\n"{chat}",2',
        "b.json": json.dumps([{"conversations": turns}]),
        "a.csv": 'prompt,answer\n"' + json.dumps(chat).replace('"', '""') + '",2',
    }.items():
        assert read(tmp_path, name, content) == [(chat, "2")], name


def test_columns_can_be_named(tmp_path):
    assert read(tmp_path, "a.csv", "Q;answer;A\nx;1;2", prompt="q", answer="A") == [("x", "2")]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", JSONL + '{"question": "x",\n' + JSONL, "line 3: not JSON"),
        ("a.jsonl", JSONL + '\n{"answer": 1}', "line 4: question must be text"),
        ("a.jsonl", JSONL + "[1]", "line 3: a row must be an object"),
        ("a.jsonl", '{"prompt": [{"role": "user"}]}', "line 1: each message"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "line 1: the prompt holds half"),
        ("a.json", '[\n{"prompt": "x"},\n{"prompt": " "}]', "line 3: prompt must be text"),
        ("a.json", "[" * 100_000, "line 1: cannot be read"),
        ("a.csv", "prompt;answer\nx;1,250", "line 2: is 1,250 in thousands"),
        ("a.csv", "prompt\n\"[{'role': 'user'\"", "line 2: prompt starts as a list"),
        ("a.csv", "q,a\n1,2", "line 2: no column of prompts among q, a"),
        ("a.csv", CSV + "x, y,3\n", "line 5: 3 cells under 2 columns"),
        ("a.csv", CSV + '"open,3\nx,4\n', "line 5: not CSV"),
        ("a.csv", "prompt,Prompt\nx,y", "line 1: two of the columns"),
        ("a.csv", "prompt\nx\né".encode("cp1252"), "line 3: this is not UTF-8"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.jsonl", "", "has no rows"),
        ("a.parquet", b"PAR1 and no more", "cut short or damaged"),
        ("a.jsonl", json.dumps({"prompt": "x" * 2**20}), "line 1: the row has"),
        ("a.csv", "prompt\n" + "x" * 2**21, "line 2: .*limit"),
    ],
    ids=lambda x: str(x)[:24],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, words):
    with pytest.raises(DataError, match=words) as caught:
        read(tmp_path, name, content)
    assert str(tmp_path / name) in str(caught.value)


def test_a_huge_file_is_refused_unread(tmp_path):
    (tmp_path / "a.jsonl").touch()
    os.truncate(tmp_path / "a.jsonl", tables.MAX_FILE_BYTES + 1)
    with pytest.raises(DataError, match="the limit is"):
        read_examples(tmp_path / "a.jsonl", "data", None, None)


def test_duplicates_are_reported_and_never_leak_into_the_held_out_share(caplog):
    rows = [{"prompt": str(n % 10), "answer": 1} for n in range(25)]
    task = Task.read(replace(CONFIG, eval_fraction=0.3), rows)
    assert "15 prompts repeat an earlier one, and are kept (data, row 11;" in caplog.text
    held_out, train = ({x.prompt for x in part} for part in (task.held_out, task.train))
    assert (len(task.held_out), len(train), held_out & train) == (3, 7, set())


def test_the_built_in_task_has_every_sum():
    task = Task.read(replace(CONFIG, eval_fraction=0.06))
    assert (len(task.train), len(task.held_out), task.rewards.names) == (762, 48, ["numeric"])
    assert all(int(x.answer) == eval(x.prompt[8:-1]) for x in task.train)
