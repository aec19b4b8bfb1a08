"""Finding the answer in a reply, and comparing it with the right one."""

import re
from fractions import Fraction

# A minus sign counts only where it cannot be a subtraction or a hyphen.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-−]\$?)?(?:(?P<whole>\d+)␣)?"
    r"(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+/[1-9]\d*|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<exponent>[eE][-+]?\d{1,3}(?!\d))?"
)
# LaTeX as plain text, in order. A mixed fraction becomes whole␣part.
_LATEX = (
    (r"\\(?:text|mathrm|mbox)\{[^{}\d]*\}(?:\^\{?\d\}?)?|\^\{?\\circ\}?|\\!|\\,", ""),
    (r"\\text(?:bf)?\{([^{}]*)\}", r"\1"),
    (r"(?<=\d) ?\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"␣\1/\2"),
    (r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2"),
    (r"\{(,)\}", r"\1"),
    (r"\\([$%])", r"\1"),
)
_INTEGER = re.compile(r"[-+]?\d{1,1000}")
_LONGEST_NUMBER = 1000


def marked(text: str) -> str:
    """The last `<answer>`, then the last `\\boxed{}`, then the last `####` line; or else it all."""
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    if "\\boxed{" in text:
        text, depth = text.rpartition("\\boxed{")[2], 1
        for index, character in enumerate(text):
            if (depth := depth + (character == "{") - (character == "}")) == 0:
                return text[:index].strip()
    _, found, rest = text.rpartition("####")
    return (rest.strip().partition("\n")[0] if found else rest).strip()


def last_number(reply: str) -> Fraction | None:
    """A box must hold just a number, since 3√2 is not 2. `####` may be only a Markdown heading."""
    if "\\boxed{" in reply:
        return sole_number(marked(reply).rpartition("=")[2])
    for text in (marked(reply), marked(reply.replace("####", " "))):
        if found := list(_NUMBER.finditer(_plain(text))):
            return _value(found[-1])
    return None


def sole_number(answer: str) -> Fraction | None:
    """The value of an answer that is one number, but for a currency sign, a percent or a stop."""
    found = _NUMBER.fullmatch(_plain(marked(answer)).lstrip("$€£+ ").rstrip("$%. "))
    return None if found is None else _value(found)


def same_number(reply: str, answer: str) -> bool:
    value = last_number(reply)
    return value is not None and value == sole_number(answer)


def same_text(reply: str, answer: str) -> bool:
    """As integers if both are, and otherwise as trimmed text."""
    ours, theirs = marked(reply), marked(answer)
    if _INTEGER.fullmatch(ours) and _INTEGER.fullmatch(theirs):
        return int(ours) == int(theirs)
    return ours == theirs


def _plain(text: str) -> str:
    for pattern, replacement in _LATEX:
        text = re.sub(pattern, replacement, text)
    return text


def _value(found: re.Match[str]) -> Fraction | None:
    if len(found[0]) > _LONGEST_NUMBER:
        return None
    size = Fraction(found["digits"].replace(",", "")) * Fraction(f"1{found['exponent'] or ''}")
    return (size + int(found["whole"] or 0)) * (-1 if found["sign"] else 1)
