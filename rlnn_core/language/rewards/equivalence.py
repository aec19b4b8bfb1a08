"""The `math` reward: whether a reply's final answer is the same mathematics as the right one."""

import re
from fractions import Fraction

from rlnn_core.language.rewards import answers, notation
from rlnn_core.language.rewards.notation import LONGEST
from rlnn_core.language.rewards.verifier import verified

_FUNCTIONS = "sqrt|sin|cos|tan|cot|sec|csc|log|ln|exp|pi"
_NO_WORDS = re.compile(rf"\\(?:begin|end)\{{\w+\}}|\\[a-zA-Z]+|\b(?:{_FUNCTIONS}|or|and|inf)\b")
_SPAN = re.compile(
    r"\$\$(.+?)\$\$|(?<!\\)\$([^$\n]+)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL
)
_LEAD_IN = re.compile(
    r"(?:\b(?:is|are|equals|get|[Ss]o|[Tt]hus|[Tt]herefore)\b[:,]?|(?i:answer)\W{0,2}:)"
)
_NEGATION = re.compile(r"(?:\bnot|n't|\bthan)(?: be| equal| equal to)?\s*$")
_IN_A_BASE = re.compile(r"\(?([0-9A-F]+)\)?_\{? ?(\d+)\}?")
# Dates, times, ranges and versions are no arithmetic: 2020-01-05 is not 2020-02-04.
# Nor is a chess move or a molecule, with its digit after a letter, a product.
_CODE = re.compile(
    r"\d+(?:-\d+)+|\d+(?:[/.:]\d+){2,}|\d\d?:\d\d(?: ?[apAP]\.?[mM]\.?)?"
    rf"|(?!.*(?:{_FUNCTIONS}))(?=.*[A-Za-z]\d)[A-Za-z\d]+"
)
_NAME = re.compile(r"[^\d+*/^-]+(?:_\{?\w+\}?|\(-?[\w.]+\))? ?")
_ROUGHLY = re.compile(r"\\approx|≈")
_AS_LATEX = (
    (r"√ ?(\d+|\w)", r"\\sqrt{\1}"),
    (r"√", "sqrt"),
    (rf"(?<![\\a-zA-Z])(?!sqrt)({_FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
    *(("π", r"\\pi "), ("∞", r"\\infty "), ("[×·]", r"\\cdot "), ("±", r"\\pm ")),
    *(("≤|<=", r"\\le "), ("≥|>=", r"\\ge "), ("≠", r"\\ne "), ("∪", r"\\cup ")),
    *(("²", "^2"), ("³", "^3"), (r"\*\*", "^"), ("°", ""), (r"∅|\\varnothing", r"\\emptyset")),
    (r"^[a-zA-Z] ?\\in\b", ""),
    (r"(?<=[(\[])(-?\d+),(?=\d{3}[)\]])", r"\1, "),  # (12,102) is a pair.
)
_DIGITS_TO_ROUND = 6


def same_maths(reply: str, answer: str) -> bool:
    given, right = answers.final(reply), answers.marked(answer)
    if given.boxed:
        return _same(given.text, right)
    text = answers.prose(given.text)
    if (formula := _last_formula(text)) is not None:
        return _same(formula, right)
    number = answers.stated_number(given)
    ending = _LEAD_IN.split(text.strip().rpartition("\n")[2])[-1].strip(" .!*")
    if number is None and notation.NUMBER.fullmatch(ending):  # It ends a column of guesses.
        return False
    is_bare = is_maths(ending) or _is_text(notation.tidied(right[:LONGEST]))
    if number is None or notation.sole_number(right) is None:
        return _same(ending, right) if is_bare else number is not None and _same(str(number), right)
    # Spelt as it was, since a percent sign or a number of decimals may decide.
    return _same(ending if notation.sole_number(ending) == number else str(number), right)


def is_maths(answer: str) -> bool:
    """A number or a formula, and not words, a date or a choice's letter."""
    if len(answer) > LONGEST:
        return False
    text = notation.without_unit(notation.tidied(answer))
    has_symbols = bool(re.search(r"[\d\\+^=<>π√∞]|\b[a-z] ?[-*/] ?[a-z]\b", text))
    is_formula = has_symbols and not _CODE.fullmatch(text) and not _has_words(text)
    return is_formula or notation.sole_number(answer) is not None


def _same(given: str, right: str) -> bool:
    if not given or max(len(given), len(right)) > LONGEST:
        return bool(given) and given == right
    ours, theirs = notation.tidied(given), notation.tidied(right)
    if notation.contradicts_itself(ours):
        return False
    exact, *rounded = _ROUGHLY.split(given, maxsplit=1)
    if rounded and _same(exact.strip(), right):
        return True
    values = notation.sole_number(given), notation.sole_number(right)
    # The right side of x + y = 0 says little of it, but a + b = 5 does answer "5".
    are_equations = _is_equation(theirs) or ("=" in theirs and _is_equation(ours))
    if values[0] is not None and values[1] is not None and not are_equations:
        return _same_value(ours, values[0], theirs, values[1])
    if _is_equation(theirs) and "=" not in ours:
        return False
    if _is_text(theirs) or (theirs.isalpha() and notation.is_upright(right)):
        return _same_words(given, right)
    if _squeezed(ours) == _squeezed(theirs):
        return True
    if re.fullmatch(r"[\d. ]+", ours) and " " in ours:  # The verifier would add them up.
        return False
    # The verifier ignores a base. The question names it, so a reply may leave it out.
    bases = _IN_A_BASE.fullmatch(ours), _IN_A_BASE.fullmatch(theirs)
    if bases[0] and bases[1]:
        return bases[0].groups() == bases[1].groups()
    if bases[0] or bases[1]:
        return (bases[0][1] if bases[0] else ours) == (bases[1][1] if bases[1] else theirs)
    ours, theirs = _without_unit(given, theirs), _without_unit(right, ours)
    return verified(_latex(ours), _latex(theirs))


def _is_equation(tidy: str) -> bool:
    """One with a formula in some variable on its left, and not just a name."""
    left, equals, _ = tidy.partition("=")
    is_one = equals and not re.search(r"[,;<>≤≥]|\\[lg]e", tidy)
    return bool(is_one and _variables(left) and not _NAME.fullmatch(left))


def _variables(tidy: str) -> set[str]:
    return set(re.findall("[a-zA-Z]", _NO_WORDS.sub(" ", tidy)))


def _without_unit(spelt: str, other: str) -> str:
    """A last letter is a variable if others precede it, or if the other answer has it too."""
    tidy = notation.tidied(spelt)
    rest = notation.without_unit(tidy)
    letters = re.findall("[a-zA-Z]", tidy[len(rest) :])
    if len(letters) != 1 or notation.is_upright(spelt):
        return rest
    in_both = letters[0] in _variables(notation.without_unit(other))
    return tidy if _variables(rest) or in_both else rest


def _same_value(ours: str, value: Fraction, theirs: str, right: Fraction) -> bool:
    """Exactly, but that 50% is also 0.5, and that 0.333333 is 1/3."""
    percents = ["%" in text or "percent" in text for text in (ours, theirs)]
    if percents[0] != percents[1] and (
        value == right * 100 if percents[0] else right == value * 100
    ):
        return True
    return (
        value == right or _rounds(right, theirs, value, ours) or _rounds(value, ours, right, theirs)
    )


def _rounds(fraction: Fraction, spelt: str, decimal: Fraction, text: str) -> bool:
    digits = re.search(r"\d*\.(\d+)", text)
    if digits is None or "." in spelt or "/" not in notation.flattened(spelt):
        return False
    precise = len(digits[0].replace(".", "").lstrip("0")) >= _DIGITS_TO_ROUND
    return precise and round(fraction, len(digits[1])) == decimal


def _last_formula(text: str) -> str | None:
    """The last formula between delimiters, unless a number follows it."""
    # Words between two dollar signs lie between two prices.
    spans = [x for x in _SPAN.finditer(text) if not (x[2] and _has_words(_bare(x[2])))]
    if not spans or re.search(r"\d", after := text[spans[-1].end() :]):
        return None
    members = [spans.pop()]
    while spans and re.fullmatch(r",? ?(?:or|and|,) ?\w{0,7} ?", _gap(spans[-1], members[0])):
        members.insert(0, spans.pop())
    before = text[: members[0].start()]
    if _NEGATION.search(before[-30:]):
        return ""
    stated = " or ".join(span[span.lastindex or 0] for span in members)
    # A lone number is read with the words around it, and a name after a number is not the answer.
    is_name = re.fullmatch(r"\s*[a-zA-Z]+\s*", stated) and re.search(r"\d[^.]*$", before)
    if is_name or notation.NUMBER.fullmatch(stated.strip()):
        return None
    return stated + "".join(re.findall(r"^ (?:thousand|[mb]illion)\b", after))


def _bare(formula: str) -> str:
    return re.sub(r"\\(?:text|mbox|mathrm)\w*\{[^{}]*\}", "", formula)


def _gap(first: re.Match[str], second: re.Match[str]) -> str:
    return first.string[first.end() : second.start()]


def _has_words(text: str) -> bool:
    """Letters in a formula, such as 2abc or xyz^2, touch its other symbols."""
    pattern = r"(?<![\w^+*/={(-])[^\W\d_]{3,}(?![\w^+*/=})(-])"
    return bool(re.search(pattern, _NO_WORDS.sub(" ", text)))


def _is_text(tidy: str) -> bool:
    """The verifier reads letters as a product, in which "team" equals "mate"."""
    is_word = re.fullmatch(r"\(?[A-Z]\)?|[^\W\d_]{3,}", tidy)
    return bool(is_word or _CODE.fullmatch(tidy) or _has_words(notation.without_unit(tidy)))


def _same_words(given: str, right: str) -> bool:
    ours, theirs = (
        re.sub(r"[\s().*]", "", notation.tidied(text[:LONGEST])).casefold()
        for text in (given, right)
    )
    return bool(ours) and ours == theirs


def _squeezed(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", text).rstrip(".")


def _latex(tidy: str) -> str:
    text = tidy.rstrip(". ").lstrip(notation.CURRENCY)
    for pattern, replacement in _AS_LATEX:
        text = re.sub(pattern, replacement, text)
    return text.strip()
