"""Data files."""

import gzip
import json
import os
import subprocess
import sys
import tracemalloc
import zlib
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from rlnn_core import DataError, GRPOConfig
from rlnn_core.language.data import files, json_rows, rows, tables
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
    "fenced.csv": f"```csv\n{CSV}```\n",
    "titled.csv": "Question\nMy sums,\n\n" + CSV,
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_files_as_people_save_them(tmp_path, name, encoding, ending):
    content = FILES[name].replace("\n", ending).encode(encoding)
    assert read(tmp_path, name, content) == CLEAN
    assert read(tmp_path, f"{name}.gz", gzip.compress(content)) == CLEAN


@pytest.mark.parametrize("layout", ["lines", "array", "wrapped"])
def test_json_that_is_longer_than_the_readers_window(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(json_rows, "_AHEAD", 97)
    records = [{"prompt": "é" * (n % 7 + 1), "answer": n, "ok": False} for n in range(300)]
    lines = "\n".join(map(json.dumps, records))
    array = "[" + lines.replace("\n", ",\n") + "]"
    text = {"lines": lines, "array": array, "wrapped": f'{{"data": {array}}}'}[layout]
    (tmp_path / "a.json").write_text(text)
    found = read_examples(tmp_path / "a.json", "data", None, None)
    assert [x.columns for x in found] == records
    assert [int(x.place.split()[-1]) for x in found] == list(range(1, 301))
    broken = text.replace('"answer": 250,', '"answer": 250')
    column = broken.split("\n")[250].index('"ok"') + 1
    with pytest.raises(DataError, match=f"line 251, column {column}"):
        read(tmp_path, "a.json", broken)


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
        ("a.jsonl", JSONL + '{"prompt": "x"\n"a": {}}\n{"prompt": "y"},{}\n', "line 3: not JSON"),
        ("a.jsonl", JSONL + '{"question": "x"},{}\n' + JSONL, "line 3: question must be text"),
        ("a.jsonl", JSONL + '{"question": NaN}\n' + JSONL, "line 3: question .* got nan"),
        ("a.jsonl", "", "has no rows"),
        ("a.json", '[{"prompt": "x"},\n', "line 2: .*ends inside its list"),
        ("a.jsonl", '[{"prompt": "x"}]\n[]', "line 2: more follows the list"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "cut short or damaged"),
        ("a.jsonl.gz", gzip.compress(f"{JSONL}{{]".encode(), mtime=0), "line 3: not JSON"),
        ("a.jsonl", JSONL.encode() * 500 + b"\xe9!", "line 1001: this is not UTF-8"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04", "save it as JSONL"),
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


def test_the_limit_holds_for_the_unpacked_size(tmp_path, monkeypatch):
    for module in (rows, files):
        monkeypatch.setattr(module, "MAX_FILE_BYTES", 10_000)
    records = [{"prompt": "x" * 100}] * 200
    parquet.write_table(pa.Table.from_pylist(records), tmp_path / "b.parquet")
    for name, content in {
        "a.json.gz": gzip.compress(json.dumps(records).encode()),
        "a.parquet": (tmp_path / "b.parquet").read_bytes(),
    }.items():
        assert len(content) < 2000
        with pytest.raises(DataError, match="unpacked, and the limit is 10,000"):
            read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("text", "middle"),
    [
        ('prompt\na\nb\n"Go on:\ninput,output\n1,2"\nd\ne\n', "Go on:\ninput,output\n1,2"),
        ('id,prompt\n1,a\n2,b\n3,"Go on:\ninput;output\n"\n4,d\n5,e', "Go on:\ninput;output\n"),
        ("prompt,word\na,x\nb,y\ninput,output\nd,z\ne,w", "input"),
    ],
)
def test_a_row_is_never_taken_for_the_header(tmp_path, text, middle):
    """F5."""
    assert [x for x, _ in read(tmp_path, "a.csv", text)] == ["a", "b", middle, "d", "e"]


def test_skipped_lines_that_may_be_rows_are_reported(tmp_path, caplog):
    read(tmp_path, "a.csv", "My sums\n\n" + CSV)
    assert not caplog.text
    read(tmp_path, "a.csv", "q,a\nwhat is it,text\nx,y")
    assert "line 2 is taken as the header" in caplog.text


@pytest.mark.parametrize("cell", ["1.000", "-12.500", "1.000 €", "$2,500"])
def test_a_number_that_may_be_in_thousands_is_refused(tmp_path, cell):
    """F7."""
    with pytest.raises(DataError, match=r"line 2: is .* in thousands"):
        read(tmp_path, "a.csv", f"question;answer\na;{cell}\nb;2\n")
    with pytest.raises(DataError, match=r"line 2: is .* in thousands"):
        read(tmp_path, "a.tsv", f"question\tanswer\na\t{cell}\nb\t2,5\n")


@pytest.mark.parametrize(
    ("delimiter", "cells"),
    [(";", ["0.125", "2"]), (";", ["3.142", "2.5"]), (",", ["3.142"]), ("\t", ["3.142"])],
)
def test_a_point_that_is_clearly_decimal_is_read(tmp_path, delimiter, cells):
    text = "".join(f"question{delimiter}{cell}\n" for cell in ["answer", *cells])
    assert [answer for _, answer in read(tmp_path, "a.csv", text)] == cells


def test_a_row_of_totals_is_reported(tmp_path, caplog):
    read(tmp_path, "a.csv", CSV + "Total,9\n")
    assert "line 5: this row looks like a total" in caplog.text


def test_a_decimal_comma_is_reported(tmp_path, caplog):
    assert read(tmp_path, "a.csv", "question;answer\na;2,5") == [("a", "2,5")]
    assert "line 2: 2,5 is read as it stands" in caplog.text


@pytest.mark.parametrize(
    "answers",
    [
        pa.array([0.1], pa.float32()),
        pa.array(np.array([0.1], np.float16)),
        pa.array([[0.1]], pa.list_(pa.float32())),
        pa.array([0.1], pa.float32()).dictionary_encode(),
        pa.array([{"ground_truth": 0.1}], pa.struct({"ground_truth": pa.float32()})),
        pa.array([b"0.1"]),
    ],
    ids=lambda x: str(x.type),
)
def test_an_answer_in_parquet_is_what_was_written(tmp_path, answers):
    """F6."""
    parquet.write_table(pa.table({"prompt": ["x"], "answer": answers}), tmp_path / "a.parquet")
    assert read_examples(tmp_path / "a.parquet", "data", None, None)[0].answer == "0.1"


def test_copies_of_a_row_take_little_memory(tmp_path):
    chats = [[{"role": "user", "content": f"{n} " * 2000}] for n in range(20)]
    lines = (json.dumps({"prompt": chats[n % 20], "answer": 1, "id": n}) for n in range(2000))
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    tracemalloc.start()
    try:
        found = read_examples(path, "data", None, None)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [x.prompt for x in found] == chats * 100
    assert held < path.stat().st_size / 5


def test_values_that_only_compare_equal_are_not_merged(tmp_path):
    values = ["1", "1.0", "true"]
    text = "\n".join(f'{{"prompt": "x", "answer": {{"ground_truth": {x}}}}}' for x in values)
    assert [answer for _, answer in read(tmp_path, "a.jsonl", text)] == ["1", "1.0", "True"]


def test_text_files_need_no_extra(tmp_path):
    (tmp_path / "a.csv").write_text("query,answer,interactions\nx,y,[]")
    (tmp_path / "a.json").write_text('[{"query": "x", "answer": "y", "interactions": []}]')
    program = (
        "import sys; sys.modules.update(pyarrow=None, datasets=None, msgspec=None)\n"
        "from rlnn_core.memory_rl.conversations import read_conversations\n"
        "for path in sys.argv[1:]: print(read_conversations(path, 'data')[0].turns)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, *tmp_path.iterdir()])
    assert printed.decode().splitlines() == ["(('x', 'y'),)"] * 2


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


ROWS = [{"prompt": f"p{n % 10}", "answer": n % 10, "id": n} for n in range(25)]


def test_the_seeded_split_and_the_fingerprint_are_those_of_stored_runs():
    task = Task.read(replace(CONFIG, eval_fraction=0.3), ROWS)
    assert [x.prompt for x in task.held_out] == ["p9", "p1", "p7"]
    pairs = [(json.dumps(x.prompt), x.answer) for x in task.train + task.held_out]
    assert task.fingerprint() == zlib.crc32(repr(pairs).encode())


def test_digests_choose_what_is_held_out():
    digests = [x.digest for x in read_examples(ROWS, "data", None, None)]
    assert digests[0] == "9424f124304d5704"
    task = Task.read(CONFIG, ROWS[1:], held_out=[digests[7], "gone", digests[0], digests[7]])
    assert [x.columns["id"] for x in task.held_out] == [7, 10]
    assert [x.columns["id"] for x in task.train] == [n for n in range(25) if n % 10 not in (0, 7)]
    with pytest.raises(DataError, match="none of the 1 held-out prompts"):
        Task.read(CONFIG, ROWS, held_out=["gone"])
    with pytest.raises(DataError, match="every prompt is held out"):
        Task.read(CONFIG, ROWS, held_out=digests)
