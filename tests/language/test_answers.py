"""Which part of a reply is its answer, and when that is the right one."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from chat_models import CASES

from rlnn_core import GRPOConfig
from rlnn_core.language.data.task import Task
from rlnn_core.language.rewards import verifier
from rlnn_core.language.rewards.choice import first_release_choice
from rlnn_core.language.rewards.formats import Format
from rlnn_core.language.rewards.functions import Sample, TrainerState


def task_of(answers, rewards=None):
    rows = [{"prompt": f"p{n}", "answer": answer} for n, answer in enumerate(answers)]
    return Task.read(GRPOConfig(), rows, [{**rows[0], "prompt": "held out"}], rewards)


def earned(reply, answer, reward=None, opening=""):
    task = task_of([answer], reward)
    return task.rewards([Sample(task.train[0], reply, [], opening)], TrainerState(0, 1)).totals[0]


@pytest.mark.parametrize("reward", [None, "numeric", "math"])
@pytest.mark.parametrize("case", ["B52", "B55", "F2", "F9"])
def test_reported_faults_of_extraction(case, reward):
    given = [earned(x["reply"], x["answer"], reward) for x in CASES[case]["inputs"]]
    assert given == CASES[case]["expected"]


def test_a_file_of_mixed_answers_loads_and_equal_spellings_match():
    inputs, expected = CASES["B53"]["inputs"], CASES["B53"]["expected"]
    assert task_of(inputs["file_answers"]).rewards.names == ["math"]
    assert [earned(*pair) for pair in inputs["pairs"]] == expected["pairs"]


@pytest.mark.parametrize(
    ("answers", "now", "at_first"),
    [
        (["4", "1,000", "-2.5", "So 3.\n#### 3"], "numeric", "numeric"),
        (["4", "11", "1/2"], "math", "numeric"),
        (["g1f3", "e2e4", "C6H12O6"], "exact_match", "exact_match"),
        (["x^2", r"\frac{1}{2}", r"\text{east}"], "math", "exact_match"),
        (["Paris", "Apollo 11", "1945"], "exact_match", "exact_match"),
        (["A", "C"], "exact_match", "exact_match"),
        (["2020-01-05", "4:30"], "exact_match", "numeric"),
    ],
)
def test_the_answers_choose_the_reward(answers, now, at_first):
    task = task_of(answers)
    assert (task.rewards.automatic, first_release_choice(task.train)) == (now, at_first)
    assert task_of(answers, "format").rewards.automatic is None


SAY_FIVE = [
    *("He makes $5/h.", "So the answer is *5*.", "The answer is __5__.", "**Answer:**\n> 5"),
    *("So we get \\boxed{6}.\n\nThe answer is \\boxed{5}", "2 + 3 = 4 + 1\n5", r"\boxed{a+b=5}"),
    *(r"\boxed{\textbf{(B) } 5}", r"\boxed{\text{The answer is } 5}", r"\boxed{5\text{ 个}}"),
    *(r"\boxed{5^{\text{th}}}", r"\boxed{\color{red}{5}}", "5 kg of CO2", "5. That is all."),
    *("5", "It is **5**.", "So the answer is $5$.", r"We get \(x = 5\).", "5.00", "答案是5。"),
    *(
        "It costs $2 and then $3, so $5 in all.",
        "2 + 3 = <<2+3=5>>5 eggs",
        "Total - 5",
        "- 5 eggs\n",
    ),
    *("In 2020, 5 people came.", "300 minutes, or 5 hours", "5 m/s^2", "3 -> 5", "<b>5</b>"),
    *("5!", "It is 5.\n### Step 4: check\nAll good.", "#### 2. Add up\nIt is 5.", "#### 5\nNext 7"),
    *(r"\boxed 5", r"\fbox{5}", r"\boxed{\boxed{5}}", r"\boxed{5} in a \boxed{}", r"\boxed{\$5}"),
    *(r"\boxed{6}. Wait, I miscounted: \boxed{5}", r"\boxed{5}, \boxed{5}", r"\boxed{5\%}"),
    *(r"\boxed{\frac{10}{2}}", r"\boxed{5\,\mathrm{km/h}}", r"\boxed{5\text{ square feet}}"),
    *(r"\boxed{0.5 \times 10^{1}}", r"\boxed{2 + 3 = 5}", r"\boxed{5^\circ C}", r"\boxed{5cm^2}"),
    *("Maybe 6</think>5", "<reasoning>6</reasoning><answer>It is 5 eggs</answer> of 9"),
]
DO_NOT_SAY_FIVE = [
    *("<answer>3\n4\n5</answer>", "<answer>3 | 4 | 5</answer>", r"\boxed{x=3=4=5}", "It is 5/x"),
    *(r"\boxed{n=3 \quad n=5}", r"\boxed{n=3 \\ n=5}", r"\boxed{5\text{k}}", r"\boxed{5\text{万}}"),
    *("", "3 or 5", "3 eggs or 5 eggs", "It is 3, or maybe 5.", "3, 4, 5", "1 2 3 4 5", "3-5"),
    *("between 3 and 5", "x = 3 or x = 5", "$3$ or $5$", "It is not 5.", "It isn't $5$", "x > 5"),
    *("more than 5", "5 or more", "2^5", "3√5", r"\sqrt{5}", "sqrt(5)", "x + 5", "5x", "5π", "5²"),
    *(r"\frac{x}{5}", r"\frac{5}{x}", "2.5/5", "4:5", "a_5", "negative 5", "5 thousand", "$5k"),
    *(
        "### Step 5\nLet me see",
        "#### 5. Conclusion\nUnsure",
        "Step 5: think",
        "Plan:\n5. Add them up",
    ),
    *(
        r"\boxed{3} or \boxed{5}",
        "\\boxed{3}\n\\boxed{5}",
        r"Maybe $\boxed{3}$. Or maybe $\boxed{5}$",
    ),
    *("<answer>3</answer><answer>5</answer>", "<answer>9 - 5</answer>", r"So 5. \boxed{5"),
    *(r"\boxed{5\text{ or more}}", r"\boxed{5t}", r"\boxed{5 x}", r"\boxed{\pm 5}", r"\boxed{5!}"),
    *(r"\boxed{x \neq 5}", r"\boxed{x \le 5}", r"\boxed{x != 5}", r"\boxed{5.0000001}"),
    *(r"\boxed{5 \text{ tenths}}", r"\boxed{\text{at least } 5}", r"\boxed{x=3; x=5}"),
    *(r"\boxed{x=3 \text{ or } y=4=5}", "<think>a</think>5<think>or", "[THINK]5"),
]


@pytest.mark.parametrize("reward", ["numeric", "math"])
def test_only_a_final_and_whole_answer_counts(reward):
    assert [reply for reply in SAY_FIVE if not earned(reply, "5", reward)] == []
    assert [reply for reply in DO_NOT_SAY_FIVE if earned(reply, "5", reward)] == []


@pytest.mark.parametrize("reward", ["numeric", "math", "exact_match"])
def test_thinking_that_the_template_opened_is_no_answer(reward):
    assert earned("5", "5", reward, opening="<think>\n") == 0
    assert earned("6</think>5", "5", reward, opening="<think>\n") == 1
    assert earned("5}", "5", reward, opening="It is \\boxed{") == 1
    assert earned("5", "5", reward, opening="The sum is ") == 1


MATRIX = r"\begin{pmatrix} 1/2 \\ -3 \end{pmatrix}"
EQUAL = [
    (r"\frac{2}{3} \approx 0.667", r"\frac23"),
    ("-x + 2y = 0", "x - 2y = 0"),
    (r"\frac{1}{3}\pi r^2 h", r"\frac{\pi r^2 h}{3}"),
    (r"\frac{\sqrt{3}}{4} s^2", r"\frac{\sqrt{3}s^2}{4}"),
    ("1 + 2 m", "2m+1"),
    (r"2\sqrt{3} m", r"\sqrt{12}"),
    (r"0.1\overline{6}", r"\frac16"),
    (r"\sin 30^\circ", r"\frac12"),
    (r"\emptyset", r"\varnothing"),
    *(("(12, 102)", "(12,102)"), (r"0.5}$ or $\boxed{\frac12", "1/2")),
    *((r"\sqrt{12}", r"2\sqrt3"), ("2√3", r"2\sqrt{3}"), ("2*sqrt(3)", r"2\sqrt{3}")),
    *(
        (r"\frac{1}{\sqrt{3}}", r"\frac{\sqrt{3}}{3}"),
        ("2^{10}", "1024"),
        ("pi/2", r"\frac{\pi}{2}"),
    ),
    *(("(x+1)^2", "x^2+2x+1"), ("-5i+6", "6 - 5i"), ("y = 2x + 3", "y = 3 + 2x"), ("5", "x=5")),
    *(("-2, 1", "1,-2"), (r"1 \text{ and } -2", "1,-2"), ("x=1, x=-2", "1,-2"), ("1 000", "1000")),
    *((r"1-\sqrt{19}, 1+\sqrt{19}", r"1 \pm \sqrt{19}"), (r"3 < x \le 4", "(3,4]")),
    *((r"x \in [1, 2]", "[1,2]"), (r"(1.5,-13)", r"\left( \frac{3}{2}, -13 \right)")),
    *(
        ("0.333333", r"\frac13"),
        (r"50\%", r"\frac12"),
        ("1.5", r"1\frac{1}{2}"),
        ("52_{8}", "52_8"),
    ),
    *(("East", r"\text{east}"), ("C", r"\text{(C)}"), (r"4:30 \text{ p.m.}", r"\text{4:30 p.m.}")),
    *(
        (r"288\pi \text{ cm}^3", r"288 \pi"),
        ("10080", r"10,\!080"),
        ("5000000", r"5\text{ million}"),
    ),
    *((r"\begin{bmatrix} 0.5 \\ -3 \end{bmatrix}", MATRIX), (r"\frac{\cos x}{\sin x}", r"\cot x")),
    *((r"\{2, 1\}", r"\{1,2\}"), ("ba", "ab"), (r"(-∞, 0) ∪ (1, ∞)", r"(-\infty,0)\cup(1,\infty)")),
]
UNEQUAL = [
    *((guess, "5x - 7y + 11z + 4 = 0") for guess in ("x+y+z=0", "x=0", "0")),
    ("x^2+y^2=1", "x^2-y^2=1"),
    ("2x=5", "x=5"),
    ("f3g1", "g1f3"),
    ("C6H6O12", "C6H12O6"),
    (r"\frac{1}{3} \pi r^2 h", r"\frac{1}{3} \pi r^2"),
    ("x^2 + 3 m", "x^2+3"),
    (r"\text{no}", r"\text{on}"),
    (r"\frac{1}{2004!}", r"\frac{1}{2006!}"),
    ("12102", "(12,102)"),
    *(("3", r"2\sqrt3"), ("3.46", r"2\sqrt{3}"), ("0.33", r"\frac13"), ("(5,2)", "(2,5)")),
    *(("[3,4]", "(3,4]"), ("1", "1,-2"), ("1,-2,3", "1,-2"), ("52_9", "52_8"), ("2c", "2d")),
    *(("seat", r"\text{east}"), (".000067", ".0000672"), ("0.0000001", "10^{-9}"), ("2", "2m")),
    *(
        ("2020-02-04", "2020-01-05"),
        (r"4:30 \text{ a.m.}", r"\text{4:30 p.m.}"),
        ("x > 2", "x < 2"),
    ),
    *(
        (r"\sqrt2 \text{ million}", r"\sqrt{2}"),
        (r"\text{not } \pi", r"\pi"),
        ("A, C", r"\text{(C)}"),
    ),
    *(
        (r"\begin{pmatrix} -3 \\ 1/2 \end{pmatrix}", MATRIX),
        ("1 2", "12"),
        ("2 3", "6"),
        ("2 3", "5"),
    ),
]


def test_equal_mathematics_is_equal_however_it_is_spelt():
    assert [x for x in EQUAL if not earned(rf"So $\boxed{{{x[0]}}}$.", x[1], "math")] == []
    assert [x for x in UNEQUAL if earned(rf"So $\boxed{{{x[0]}}}$.", x[1], "math")] == []


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        (r"Of 12 ways, the side is $\sqrt{12}$.", r"2\sqrt{3}", 1),
        (r"The answer is 2\sqrt{3}.", r"2\sqrt{3}", 1),
        ("<answer>1 + x</answer>", "x+1", 1),
        ("The answer is east.", r"\text{east}", 1),
        (r"It is $\pi$ or $2\pi$.", r"2\pi", 0),
        (r"It is not $2\pi$.", r"2\pi", 0),
        (r"I tried $2\pi$, but it comes to 7.", r"2\pi", 0),
    ],
)
def test_a_formula_needs_no_box(reply, answer, right):
    assert earned(reply, answer, "math") == right


def test_a_formula_that_never_finishes_is_cut_short_off_the_main_thread(monkeypatch, caplog):
    assert earned(r"\boxed{x+x}", "2x", "math") == 1
    monkeypatch.setattr(verifier, "CPU_SECONDS", 0.3)
    with ThreadPoolExecutor(1) as pool, caplog.at_level(logging.WARNING):
        assert pool.submit(earned, r"\boxed{9^{9^{9^{9}}}}", "2x", "math").result(50) == 0
    assert "ran out of time" in caplog.text
    monkeypatch.undo()
    assert earned(r"\boxed{3x-x}", "2x", "math") == 1


def test_a_reply_is_never_run(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path / 'ran'}').touch()"
    for reply in (code, rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}}}", f"${code}$"):
        assert earned(reply, "2x", "math") == 0
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("reward", ["numeric", "math", "exact_match", "format"])
def test_a_long_repetitive_reply_is_read_quickly(reward):
    pieces = [
        "\\boxed{",
        "{",
        "9",
        "1,",
        " ",
        "\n",
        "$",
        "\\(",
        "<answer>",
        "#### ",
        "a",
        "\\text{",
    ]
    start = time.process_time()
    for piece in [*pieces, "</think><answer></answer>", "\\boxed{1}"]:
        assert earned("<think></think>" + piece * 20_000 + "x", "5", reward) == 0
    assert time.process_time() - start < 5


WELL_FORMED = "<think>a</think>\n<answer>8</answer>"


@pytest.mark.parametrize(
    ("opening", "reply", "met"),
    [
        ("", WELL_FORMED, True),
        ("", WELL_FORMED * 2, False),
        ("", WELL_FORMED + "<answer>9</answer>", False),
        ("", "<think>a</think>b</think><answer>8</answer>", False),
        ("", "a</think><answer>8</answer>", False),
        ("<think>\n", "a</think><answer>8</answer>", True),
        ("<think>\n", WELL_FORMED, False),
        ("Let me see.\n<think>", "a</think><answer>8</answer>", True),
        ("<think>\n\n</think>\n\n", "<answer>8</answer>", True),
    ],
)
@pytest.mark.parametrize(
    "pattern", [GRPOConfig.format_pattern, r"^<think>.*</think>\s*<answer>.*</answer>$"]
)
def test_a_format_is_of_the_whole_turn_and_is_met_once(pattern, opening, reply, met):
    assert Format(pattern)(opening, reply) is met


def test_a_pattern_may_ask_for_repeats_or_ignore_closed_thinking():
    assert Format("(<step>.*?</step>)+")("", "<step>a</step><step>b</step>")
    assert Format("<answer>.*</answer>")("<think>\n\n</think>\n\n", "<answer>8</answer>")
    assert not Format("<answer>.*</answer>")("<think>\n", "<answer>8</answer>")
