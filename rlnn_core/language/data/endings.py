"""Whether a chat's last message, from the assistant, is a finished reply or a begun one."""

import re
from collections import defaultdict
from collections.abc import Collection

_LONG = 200
_FINAL = re.compile(r"(?:####|\\boxed\{|<answer>)\s*(\S.*?)\s*(?:\}[\s$.]*|</answer>\s*)?$")
_CONCLUDES = re.compile(
    r"####\s*-?\d[\d.,]*\s*$|\\boxed\{[^}].*\}|</answer>\s*$|answer(?: is:?|:)\s+[^\s:]*\w\S*\s*$",
    re.IGNORECASE,
)


def begun_replies(endings: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
    """Those of the distinct (last message, answer) pairs in which the model can go on writing.

    A solution may spell its answer in a way that no search finds. So where half of a file's
    messages are seen to be finished, all of them count as finished.
    """
    answers: defaultdict[str, list[str]] = defaultdict(list)
    for text, answer in endings:
        answers[text].append(answer)
    # "Step 1:" before many answers gives nothing away, even where the answer is 1.
    finished = {
        text
        for text, each in answers.items()
        if _is_whole(text, len(each)) or 2 * sum(_holds(text, x) for x in each) > len(each)
    }
    begun = {(text, answer) for text, answer in endings if text not in finished}
    return begun if 2 * len(begun) > len(endings) else set()


def _is_whole(text: str, uses: int) -> bool:
    """It states a result, or is a long text of one row that stops at a sentence's end."""
    is_own_essay = uses == 1 and len(text) > _LONG and text.endswith((".", "!", "?", "```"))
    return is_own_essay or bool(_CONCLUDES.search(text.strip()[-300:]))


def _holds(text: str, answer: str) -> bool:
    final = _FINAL.search(answer[-300:])
    said, wanted = _words(text), _words(final[1] if final else answer)
    return wanted in said if wanted.strip() else answer in text


def _words(text: str) -> str:
    plain = re.sub(r"(?<=\d),(?=\d{3})|(?<=\d)\.0+\b", "", text.casefold())
    return " ".join(["", *re.findall(r"\d+(?:\.\d+)?|[^\W\d]+", plain), ""])
