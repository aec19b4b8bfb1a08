"""Which tokens of which rows SFT and the preference learners train on."""

import json

import pytest
from chat_models import write_chat_model
from post_training import assistant, learner, template, user
from tiny_models import grpo

import rlnn_torch
from rlnn_core import DataError

CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
WITH_A_TOOL = [
    user("q"),
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "secret"},
    assistant("a"),
]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"), ending="<|im_end|>")


def trained(name, folder, row, **settings):
    """Each row as text, with what counts in brackets."""
    agent = learner(
        rlnn_torch, name, folder, {"chat_template": "chatml-tools", **settings}, data=[row]
    )
    spelt, rows = agent.tokenizer._inner.decode, []
    for ids, counted in next(iter(agent._rows.values())):
        marked = (f"[{spelt([x])}]" if y else spelt([x]) for x, y in zip(ids, counted, strict=True))
        text = "".join(marked).replace("][", "")
        rows.append(text.replace("<|im_start|>", "^").replace("<|im_end|>", "$").replace("\n", " "))
    return rows


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("q"), assistant("a")]},
        {"messages": [user("q"), assistant("a"), user("unanswered")], "prompt": "q"},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        {"messages": json.dumps([user("q"), assistant("a")])},
        {"prompt": [user("q")], "completion": [assistant("a")]},
        {"prompt": "q", "completion": [user("q"), assistant("a")]},
        {"messages": [user("q")], "response": "a"},
        {"prompt": "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "completion": "a"},
        {"Question": "q", "Answer": "a"},
        {"instruction": "q", "input": "", "output": "a"},
    ],
)
def test_every_layout_gives_the_same_tokens(row, chat):
    assert trained("SFT", chat, row) == ["^user q$ ^assistant [a$]"]


def test_only_the_assistants_turns_count(chat, caplog):
    (row,) = trained(
        "SFT", chat, {"messages": WITH_A_TOOL, "tools": json.dumps(TOOLS), "system": "Be brief."}
    )
    assert "tools" not in caplog.text
    assert row.startswith("^system Be brief.  You have these tools:")
    call = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'
    assert row.endswith(f"^user q$ ^assistant [{call}$] ^tool secret$ ^assistant [a$]")
    earlier = {"prompt": [user("q"), assistant("a"), user("r")], "completion": "b"}
    assert trained("SFT", chat, earlier) == ["^user q$ ^assistant a$ ^user r$ ^assistant [b$]"]
    assert trained("SFT", chat, earlier, preset="trl")[0].endswith("[b$ ]")
    assert trained("SFT", chat, {"text": "ab"}) == ["<|bos|>[ab$]"]


def test_a_begun_reply_is_continued(chat):
    row = {"prompt": [user("q"), assistant("a")], "completion": "b"}
    assert trained("SFT", chat, row) == ["^user q$ ^assistant a[b$]"]


def test_a_turn_follows_the_prompt_that_the_model_would_get(chat):
    moves_the_system = (
        "{% for m in messages[messages[0].role == 'system':] %}"
        "{{ 'S' if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
        "{{ m.content + ('?' if m.role == 'user' else '<|im_end|>') }}{% endfor %}"
    )
    row = {"system": "S", "messages": [user("q"), assistant("a"), user("r"), assistant("b")]}
    assert trained("SFT", chat, row, chat_template=moves_the_system) == ["Sq?[a$]", "q?a$Sr?[b$]"]
    drops_thinking = (
        "{% for m in messages %}{{ '<|im_start|>' + m.content.split('</think>')[-1] }}<|im_end|>"
        "{% endfor %}{{ '<|im_start|><think>' if add_generation_prompt }}"
    )
    row = {"prompt": "q", "completion": "<think>t</think>a"}
    assert trained("SFT", chat, row, chat_template=drops_thinking) == ["^q$^<think>[t</think>a$]"]


def test_a_base_model_learns_to_stop_where_its_template_does(chat, tmp_path):
    ends_otherwise = "{% for m in messages %}{{ m.content }}<|im_start|> {% endfor %}"
    row = {"prompt": "q", "completion": "a"}
    assert trained("SFT", chat, row, chat_template=ends_otherwise) == ["q^ [a^]"]
    assert trained("SFT", chat, row, chat_template=ends_otherwise.replace("<|im_start|>", "")) == [
        "q [a $]"
    ]
    settings = {"chat_template": ends_otherwise, "lora": rlnn_torch.LoRAConfig(rank=1)}
    for adapter in (False, True):
        learner(rlnn_torch, "SFT", chat, settings).export(
            out := tmp_path / str(adapter), adapter=adapter
        )
        assert grpo(rlnn_torch, str(out)).tokenizer.stop_ids == (1, 2)


def test_pairs_with_no_prompt_are_named(chat, caplog):
    trained("DPO", chat, {"user_query": "q", "chosen": "a", "rejected": "b"})
    assert "have no prompt; if a column holds it, set prompt_column" in caplog.text


def test_where_a_template_drops_thinking_each_turn_is_a_row(chat):
    turns = [user("q"), assistant("<think>t</think>a"), user("r"), assistant("<think>u</think>b")]
    assert trained("SFT", chat, {"messages": turns}, chat_template=template("qwen3")) == [
        "^user q$ ^assistant [<think> t </think>  a$]",
        "^user q$ ^assistant a$ ^user r$ ^assistant [<think> u </think>  b$]",
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "ab", "rejected": "ac"},
        {"question": "q", "chosen": [assistant("ab")], "rejected": [assistant("ac")]},
        {"chosen": [user("q"), assistant("ab")], "rejected": [user("q"), assistant("ac")]},
        {
            "prompt": "q",
            "chosen": [user("q"), assistant("ab")],
            "rejected": [user("q"), assistant("ac")],
        },
        {"conversations": [user("q")], "chosen": assistant("ab"), "rejected": assistant("ac")},
    ],
)
def test_every_layout_of_pairs_gives_the_same_tokens(row, chat):
    assert trained("DPO", chat, row) == ["^user q$ ^assistant [ab$]", "^user q$ ^assistant [ac$]"]


def test_texts_with_no_prompt_share_their_start(chat):
    row = {"chosen": "Human: q Assistant: ab", "rejected": "Human: q Assistant: ac"}
    assert trained("DPO", chat, row)[1] == "<|bos|>Human: q Assistant:[ ac$]"


@pytest.mark.parametrize(
    ("name", "row", "words"),
    [
        ("SFT", {"messages": [user("q")]}, "line 2: the conversation has no assistant turn"),
        ("SFT", {"messages": WITH_A_TOOL}, "line 2 has a message with tool_calls.*chat_template"),
        ("DPO", {"prompt": "q", "chosen": "a", "rejected": " "}, "line 2: there is no rejected"),
        ("DPO", {"prompt": "q", "chosen": "a"}, "line 2: there is no rejected reply"),
        ("DPO", {"prompt": "q", "chosen": "a", "rejected": [assistant("b")]}, "line 2: .* both be"),
        (
            "RewardModel",
            {"prompt": "q", "chosen": "a", "rejected": "b", "margin": "x"},
            "line 2: margin",
        ),
    ],
)
def test_a_bad_row_is_named_before_a_model_loads(name, row, words, chat, tmp_path, monkeypatch):
    monkeypatch.setattr(type(rlnn_torch.ENGINE), "language_model", None)
    good = {"messages": [user("p"), assistant("a")]}
    good = good if name == "SFT" else {"prompt": "p", "chosen": "a", "rejected": "b"}
    (path := tmp_path / "rows.jsonl").write_text(f"{json.dumps(good)}\n{json.dumps(row)}\n")
    with pytest.raises(DataError, match=f"rows.jsonl, {words}"):
        learner(rlnn_torch, name, chat, {"chat_template": template("smollm2")}, data=path)


def test_long_rows_are_cut_or_left_out_aloud(chat, caplog):
    rows = [{"prompt": "q" * n, "completion": "a" * 20} for n in (1, 20, 60)]
    agent = learner(rlnn_torch, "SFT", chat, {"max_length": 50}, data=rows)
    assert "1 rows are over 50 tokens, and lose their end (data, row 2)" in caplog.text
    assert "1 rows are over 50 tokens, and are left out (data, row 3)" in caplog.text
    assert agent.step()["tokens"] == 21 + 11
    with pytest.raises(DataError, match="no training row fits in 5 tokens"):
        learner(rlnn_torch, "SFT", chat, {"max_length": 5}, data=rows)
