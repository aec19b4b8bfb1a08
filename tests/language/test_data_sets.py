"""`Dataset`, `DatasetDict`, folders, and hub names, with a folder standing in for the hub."""

import json
import socket

import datasets
import pytest
from datasets import Dataset, DatasetDict

from rlnn_core import DataError, GRPOConfig
from rlnn_core.language.data import rows
from rlnn_core.language.data.examples import read_examples
from rlnn_core.language.data.task import Task

CONFIG = GRPOConfig()
CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main-train.jsonl}, {split: test, path: main-test.jsonl}]
- config_name: hard
  data_files: [{split: test, path: hard-test.jsonl}]
dataset_info:
- config_name: main
- config_name: hard
  splits: [{name: test, num_bytes: 5000, num_examples: 3}]
---
"""


def records(word):
    return [{"prompt": f"{word} {n}", "answer": n} for n in range(3)]


def words(task):
    return tuple({x.prompt.split()[0] for x in part} for part in (task.train, task.held_out))


@pytest.fixture(autouse=True)
def no_network(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("a test looked for a host")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`datasets` reads each of its repositories from a folder."""
    for repository, names in {
        "sums": ["main-train", "main-test", "hard-test"],
        "plain": ["train", "test"],
    }.items():
        (folder := tmp_path / "hub" / "acme" / repository).mkdir(parents=True)
        for name in names:
            (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records(name))))
    (tmp_path / "hub/acme/sums/README.md").write_text(CARD)
    for name in ("load_dataset_builder", "get_dataset_config_names"):

        def local(path, *args, real=getattr(datasets, name)):  # noqa: B008
            if not (folder := tmp_path / "hub" / path).exists():
                raise datasets.exceptions.DatasetNotFoundError(f"{path} doesn't exist on the Hub")
            return real(str(folder), *args)

        monkeypatch.setattr(datasets, name, local)


@pytest.mark.parametrize(
    ("data", "eval_data", "train", "held_out"),
    [
        ("acme/plain", None, "train", "test"),
        ("acme/plain:train", None, "train", "train"),
        ("acme/plain::test", None, "test", "test"),
        ("acme/sums:main", None, "main-train", "main-test"),
        ("acme/sums:hard", None, "hard-test", "hard-test"),
        ("acme/sums:main:test", "acme/plain", "main-test", "test"),
        ("hub/acme/plain", "hub/acme/sums:hard", "train", "hard-test"),
    ],
)
def test_a_name_chooses_its_config_and_split(hub, data, eval_data, train, held_out):
    assert words(Task.read(CONFIG, data, eval_data)) == ({train}, {held_out})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acme/sums", r"(?s)'main', 'hard'.*acme/sums:config"),
        ("acme/sums:main:trian", "acme/sums:main has no split 'trian'; did you mean 'train'"),
        ("acme/sums:mian:train", "'mian' not found"),
        ("acme/none", "acme/none is not a file, so it is taken as a data set on the hub"),
    ],
)
def test_a_wrong_name_is_explained(hub, name, message):
    with pytest.raises(DataError, match=message):
        Task.read(CONFIG, name)


def test_a_split_over_the_limit_is_not_downloaded(hub, monkeypatch):
    monkeypatch.setattr(rows, "MAX_FILE_BYTES", 4000)
    with pytest.raises(DataError, match="acme/sums:hard holds 5,000 bytes"):
        Task.read(CONFIG, "acme/sums:hard")


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("data/trian.jsonl", "did you mean 'train.jsonl'"),
        ("data/train", "did you mean 'train.jsonl'"),
        ("dta/train.jsonl.gz", ""),
        ("gsm8k", "owner/name"),
    ],
)
def test_a_mistyped_file_is_not_looked_for_on_the_hub(tmp_path, name, hint):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").touch()
    with pytest.raises(DataError, match=f"cannot read {name}: No such file.*{hint}"):
        Task.read(CONFIG, name)


def test_a_date_stays_as_it_was_written(tmp_path):
    (tmp_path / "csv").mkdir()
    (tmp_path / "csv/train.jsonl").write_text('{"prompt": "When?", "answer": "2020-01-31"}')
    assert read_examples("csv", "data", None, None)[0].answer == "2020-01-31"


def test_a_dataset_dict_holds_out_its_own_split(tmp_path, caplog):
    splits = DatasetDict(
        {x: Dataset.from_list(records(x)) for x in ("test", "train", "validation")}
    )
    splits.save_to_disk(tmp_path / "saved")
    for data in (splits, tmp_path / "saved"):
        task = Task.read(CONFIG, data)
        assert words(task) == ({"train"}, {"validation"})
    assert "data, split validation is held out" in caplog.text
    again = Task.read(CONFIG, splits, held_out=[x.digest for x in task.held_out])
    assert again.fingerprint() == task.fingerprint()
    with pytest.raises(DataError, match="no split called train, but has test, validation"):
        Task.read(CONFIG, DatasetDict({x: splits[x] for x in ("test", "validation")}))


def test_a_dataset_is_read_as_its_user_sees_it():
    features = datasets.Features(prompt=datasets.Value("string"), answer=datasets.Value("float32"))
    data = Dataset.from_dict({"prompt": ["a", "b"], "answer": [0.1, 0.2]}, features).select([1, 0])
    loud = data.with_transform(lambda x: {"prompt": [p.upper() for p in x["prompt"]]})
    found = [
        [(x.prompt, x.answer) for x in read_examples(each, "data", None, None)]
        for each in (data, data.with_format("numpy"), loud)
    ]
    assert found == [[("b", "0.2"), ("a", "0.1")]] * 2 + [[("B", None), ("A", None)]]


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="an older datasets")
def test_messages_that_a_dataset_holds_as_json(tmp_path):
    chat = [{"role": "user", "content": "x", "name": "Ann"}]
    features = datasets.Features(prompt=datasets.List(datasets.Json()))
    data = Dataset.from_dict({"prompt": [chat]}, features)
    data.to_parquet(tmp_path / "a.parquet")
    for source in (data, tmp_path / "a.parquet"):
        assert read_examples(source, "data", None, None)[0].prompt == chat
