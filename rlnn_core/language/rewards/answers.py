"""Finding the final answer in a reply, and comparing it as a number or as text."""

import re
from fractions import Fraction
from typing import NamedTuple

from rlnn_core.language.rewards import notation
from rlnn_core.language.rewards.notation import LONGEST, NUMBER
from rlnn_core.language.thinking import CLOSES, OPENS, after_thinking

_BOX_PARTS = re.compile(r"(?P<box>\\(?:boxed|fbox) ?\{)|\\boxed (?P<bare>[^\s${}]+)|\\.|[{}]")
# What lies between the members of a list of answers, or of guesses.
_JOINING = re.compile(
    r"\b(?:or|and|maybe|perhaps|possibly|probably|either|else|also|alternatively|it|is|s|could"
    r"|might|may|be|the|answer|text|q?quad)\b|\b[a-z](?:_\d)? ?=|[\W_]",
    re.IGNORECASE,
)
_HEADING = re.compile(
    r"^ *(?:#{1,6} .*\n(?=\s*\S)|(?:#{1,6} |\*\*)? *(?:Step|Part|Case) \d+\b"
    r"|(?:#{1,6} \d+|(?<=\n)\d+|1)[.)] (?=\S))",
    re.MULTILINE,
)
_EMPHASIS = re.compile(r"(?<![\w)}*])(\*|__?)(?=[^\s*_])([^*_\n]{1,60})(?<=\S)\1(?![\w(*])")
_CONCLUSION = re.compile(r"(?i)\W*[.\n]\W*the answer is\W*")
_CLUTTER = re.compile(
    r"</?\w+>|<\|\w+\|>|(?:(?<=\d m)|(?<=\dm)|(?<=[ckm]m|ft|in|yd|mi)|(?<=/s)"
    r"|(?<=units|eters|etres|nches)|(?<=feet))(?:\^\{?[23]\}?|[²³])"
)
_OPERATOR = r"[+*/×÷·]|\\(?:times|cdot|div)"
_BEFORE_A_PIECE = re.compile(
    rf"(?:[\w)}}] ?(?:{_OPERATOR})|(?:[\d)}}]|\b[a-z]) ?-|\d(?: x| to| plus| minus| times)"
    r"|\d[:,.](?! )|\^[{(]?|\w_\{?|\}\{|[<>!]=|[<>≤≥≠±√]|\\(?:[lg]eq?|neq?|[lg]t|pm)|\\frac\{"
    r"|(?:sqrt|\blog|\bln|\bsin|\bcos|\btan|root of) ?[{(]?"
    r"|(?:\bnot|n't|\bnever)(?: be| equal| equal to)?|\bthan)"
    rf" ?[{notation.CURRENCY}]?$"
)
_AFTER_A_PIECE = re.compile(
    rf" ?(?:(?:{_OPERATOR}) ?[(\\]|[-+*] ?[a-z]\b|/ ?(?![hsd]\b)[a-z]\b"
    r"|[\^²³π√]|\\(?:pi|sqrt|frac)|\}\{"
    r"|(?:pi|squared|cubed|factorial|or (?:more|less|fewer)|and a half|is (?:wrong|incorrect"
    r"|not (?:right|correct|the answer)))\b)|[xyzinkKM]\b"
)
_BETWEEN_GUESSES = re.compile(
    r"(?P<unit> ?[^\W\d]+|%)??[,.?]? ?(?:(?:or|maybe|perhaps|possibly),? )+(?:it is |\w ?= ?)?\W?",
    re.IGNORECASE,
)
_BETWEEN_MEMBERS = re.compile(r" ?(?:[,;|]|,? and|(?=.)) ?(?:\w ?= ?)?| ")
_MOST_MEMBERS = 50
_INTEGER = re.compile(r"[-+]?\d{1,1000}")


class Final(NamedTuple):
    text: str
    boxed: bool = False
    """A box holds the answer alone. Other text may be a sentence."""


def final(turn: str) -> Final:
    """After any thinking: the last `<answer>`, then box, then `####` line; or else it all."""
    text = after_thinking(turn)
    if "<answer>" in text:
        pieces = [piece.partition("</answer>") for piece in text.split("<answer>")[1:]]
        text = _last_list([(inside, after) for inside, _, after in pieces])
    if (boxes := _boxes(text)) is None:
        return Final("", boxed=True)
    if boxes:
        return Final(_last_list(boxes), boxed=True)
    _, found, rest = text.rpartition("####")
    line, _, more = rest.strip().partition("\n")
    is_heading = _HEADING.match(line) or (more and notation.sole_number(line) is None)
    return Final((line if found and not is_heading else text).strip())


def marked(turn: str) -> str:
    return final(turn).text


def sole_number(answer: str) -> Fraction | None:
    return notation.sole_number(marked(answer))


def stated_number(answer: Final) -> Fraction | None:
    """A box must hold just a number, since 3√2 is not 2. Other text gives its last number."""
    if answer.boxed:
        return notation.sole_number(answer.text)
    text = notation.flattened(_CLUTTER.sub(" ", notation.tidied(prose(answer.text))))
    text = re.sub(" +", " ", re.sub("[-=]>", "→", text))
    if not (found := list(NUMBER.finditer(text))):
        return None
    # The 2 of CO2 is part of a name.
    found = [x for x in found if not text[x.start() - 1 : x.start()].isupper()] or found
    last = found[-1]
    before, after = text[: last.start()][-40:], text[last.end() :]
    if _BEFORE_A_PIECE.search(before) or _AFTER_A_PIECE.match(after):
        return None
    if len(found) > 1 and _are_guesses(found[-2], last):
        return None
    return notation.value_of(last)


def prose(text: str) -> str:
    """The end of a reply, without Markdown, the numbers of steps, and GSM8K's <<sums>>."""
    text = re.sub("<<[^<>]*>>", "", _HEADING.sub("", text[-2 * LONGEST :]))
    return _EMPHASIS.sub(r"\2", re.sub("(?m)^> ", "", text))


def without_lead_in(opening: str) -> str:
    """The opening of a turn, unless it is only words such as "Answer:", or finished thinking."""
    rest = CLOSES.split(opening)[-1]
    return opening if OPENS.search(rest) or re.search(r"<answer>|\\boxed|####", rest) else ""


def same_number(reply: str, answer: str) -> bool:
    value = stated_number(final(reply))
    return value is not None and value == sole_number(answer)


def same_text(reply: str, answer: str) -> bool:
    """As integers if both are, and otherwise as trimmed text."""
    ours, theirs = marked(reply), marked(answer)
    if _INTEGER.fullmatch(ours) and _INTEGER.fullmatch(theirs):
        return int(ours) == int(theirs)
    return bool(ours) and ours == theirs


def _joins(between: str) -> bool:
    """Whether two answers with this text between them are members of one list."""
    return len(between) < 60 and not (_JOINING.sub("", between) or _CONCLUSION.fullmatch(between))


def _are_guesses(first: re.Match[str], second: re.Match[str]) -> bool:
    between, after = first.string[first.end() : second.start()], first.string[second.end() :]
    if notation.value_of(first) == notation.value_of(second):
        return False
    if found := _BETWEEN_GUESSES.fullmatch(between):
        # "120 minutes, or 2 hours" says one thing twice.
        restates = found["unit"] and re.match(r" ?[^\W\d]", after)
        return not restates or after.strip().startswith(found["unit"].strip().rstrip("s"))
    if between.strip(" ") == "\n":  # A column of numbers, unless the first ends some working.
        return not first.string[: first.start()].rpartition("\n")[2].strip()
    # "In 2020, 18 people came" is no list.
    return bool(_BETWEEN_MEMBERS.fullmatch(between)) and not (
        between == ", " and re.match(r" [^\W\d]", after)
    )


def _boxes(text: str) -> list[tuple[str, str]] | None:
    """Each box's content and the text up to the next. None if the last box was cut off."""
    spans: list[tuple[int, str, int]] = []
    depth = start = inside = 0
    for part in _BOX_PARTS.finditer(text):
        if depth == 0 and part["bare"]:
            spans.append((part.start(), part["bare"], part.end()))
        elif part["box"] and depth == 0:
            depth, start, inside = 1, part.start(), part.end()
        elif depth and (part["box"] or part[0] == "{"):
            depth += 1
        elif depth and part[0] == "}" and (depth := depth - 1) == 0:
            content = re.sub(r"^\\boxed\{(.*)\}$", r"\1", text[inside : part.start()].strip())
            spans += [(start, content, part.end())] * bool(content)
    if depth:
        return None
    starts = [*(span[0] for span in spans[1:]), len(text)]
    return [(x, text[end:until]) for (_, x, end), until in zip(spans, starts, strict=False)]


def _last_list(answers: list[tuple[str, str]]) -> str:
    """The last answer, with those that are offered together with it."""
    members = {answers[-1][0].strip(): None}
    for content, after in reversed(answers[:-1]):
        if not _joins(after):
            break
        members[content.strip()] = None
    if len(members) > _MOST_MEMBERS:
        return ""
    # 0.5 and 1/2 are one answer.
    distinct = {notation.sole_number(member) or member: member for member in reversed(members)}
    return " or ".join(distinct.values())
