"""Reading a number, however it is written: LaTeX, signs, currencies, scales and units."""

import re
from fractions import Fraction

_SCALES = {
    "hundred": 10**2,
    "thousand": 10**3,
    "lakh": 10**5,
    "million": 10**6,
    "crore": 10**7,
    "billion": 10**9,
    "trillion": 10**12,
}
_SCALE = "|".join(_SCALES)
CURRENCY = "$€£¥₹₩₽"
# A minus sign counts only where it cannot be a subtraction or a hyphen.
NUMBER = re.compile(
    rf"(?P<sign>(?<![0-9A-Za-z)}}])-[{CURRENCY}]?)?(?:(?P<whole>\d+)␣)?"
    r"(?P<digits>[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+/[1-9]\d*(?!\.?\d)|\d+(?:\.\d+)?"
    r"|(?<![\w.])\.\d+)"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})(?!\d))?"
    rf"(?P<scales>(?: ?(?i:{_SCALE})s?\b)*)"
)
_SHORT_UNITS = "[kcmdnµ]m|[km]g|m[lLs]|ft|in|yd|mi|lbs?|oz|hrs?|yrs?|mph|kph|sq|cc|[kM]?Hz|k[WJ]h?"
# After a number these words change its meaning, so they are no unit.
_NO_UNITS = (
    f"(?:{_SCALE})s?|or|and|not|no|to|than|least|most|maybe|perhaps|plus|minus|times|over|divided"
    "|squared|cubed|factorial|root|sqrt|pi|sin|cos|tan|cot|csc|log|exp|mod|half|halves|thirds?"
    r"|\w*(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths?|wrong|incorrect|[ap]\.?m"
)
_WORD = rf"(?!(?i:{_NO_UNITS})\b)(?:[^\W\d_]{{3,20}}|{_SHORT_UNITS}|[mgshLJNWVKCF])\b\.?"
_POWER = r"(?:\^(?:-?[123]|\{-?[123]\})|[²³])"
_UNIT = re.compile(
    rf"(?:(?<=[\d}})\]])|(?<=\\pi))(?: {_WORD}|(?:{_SHORT_UNITS})\b|(?=°)°[CF]?){_POWER}?"
    rf"(?:(?: | ?/ ?| (?:a|of) ){_WORD}{_POWER}?){{0,3}}$"
)
_FONT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:bf|rm|it|sf)|mbox|boldsymbol|bm|emph|underline)"
_VULGAR = {"½": "1/2", "⅓": "1/3", "⅔": "2/3", "¼": "1/4", "¾": "3/4", "⅛": "1/8"}
_TRIGONOMETRY = r"((?:sin|cos|tan|cot|sec|csc)(?:\^\d)?) ?"
_REPEATING = re.compile(r"(?<![\d.])(\d{0,20})\.(\d{0,20})\\(?:overline|bar) ?\{(\d{1,20})\}")
# Each leaves LaTeX that means the same, in order.
_TIDYING = (
    (r"[−–‒﹣－]|(?<!\w)—(?=\d)", "-"),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])|\\!\s*", ""),
    (r"(?<=\d)(?:\\,|[\u2009\u202f])(?=\d{3}(?!\d))|\{,\}", ","),
    (r"(?<!\\)\\[ ,;:]|\\q?quad|(?<=\S)~|[^\S\n]", " "),
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", "°"),
    (rf"{_TRIGONOMETRY}(?:\(([\d.]+)°\)|([\d.]+)°)", r"\1(\2\3\\pi/180)"),
    (r"(?<!\\)\\[()\[\]]|(?<!\w)\*\*|\*\*(?![\w(])|`", ""),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\frac ?(\d) ?", r"\\frac{\1}"),
    (r"(\\frac\{[^{}]*\}) ?(\d)", r"\1{\2}"),
    (r"\\([$%])", r"\1"),
    (r"\$|\\(?:text)?color\{\w+\}", ""),
    (rf"(?<=\d)(?:\^\{{(?:{_FONT}\{{)?(?:st|nd|rd|th)\}}?\}}|(?:st|nd|rd|th)\b)", ""),
    # Set upright, even one letter is a unit, unless it may be a scale or a constant.
    (rf"(?<=\d) *{_FONT}\{{ *(?![kMBiexyzπ百千万亿]|[ap]m|pi|or)[^\W\d_]{{1,2}} *\}}$", " unit"),
    *[(rf"(?<![\w}}]){_FONT} ?\{{([^{{}}]*)\}}", r"\1"), (rf"{_FONT} ?\{{([^{{}}]*)\}}", r" \1")]
    * 2,
    (r"\{\\(?:bf|rm|it) ([^{}]*)\}", r" \1"),
    (r" +", " "),
    (r" \^", "^"),
    (r"(= ?-?[\d./]+)(?: ?\\\\ ?| )(?=[a-zA-Z](?:_\{?\d\}?)? ?=)", r"\1, "),
)
# Numbers as NUMBER reads them. A mixed fraction becomes whole␣part.
_FLATTENING = (
    (r"(?<=\d) ?\\frac\{(\d+)\}\{(\d+)\}", r"␣\1/\2"),
    (r"(?<![-\d])\\frac\{(-\d+)\}\{(\d+)\}", r"\1/\2"),
    (r"\\frac\{(\d+)\}\{-(\d+)\}", r"-\1/\2"),
    (r"\\frac\{(\d+)\}\{(\d+)\}", r"\1/\2"),
    *[(rf"(?<=\d) ?{sign}", f"␣{part}") for sign, part in _VULGAR.items()],
    *_VULGAR.items(),
    (r"(?<=\d) (\d{1,2}/\d{1,2})\b", r"␣\1"),
    (r"(?<=\d) ?(?:\\times|\\cdot|[×*]) ?10\^(?:\{([-+]?\d+)\}|([-+]?\d+))", r"e\1\2"),
    (rf"(?i)\bnegative (?=[{CURRENCY}]?\d)", "-"),
    (r"(?:(?<=[=:] )|(?<=is ))(?:- |minus )(?=\d)|^minus (?=\d)|^- (?=[\d.,/]+$)", "-"),
)
_NAMED = re.compile(r"[^,;<>!≠]*(?:=|\\approx|≈)")
_LABEL = re.compile(
    r"\([A-E]\) ?(?=.)"
    r"|(?i:(?:the )?(?:final )?answer(?: is)?:?|about|approximately|USD|EUR|Rs\.?) ?"
)
_ALTERNATIVES = re.compile(r"\b(?:or|and|not)\b|\\(?:[lg]eq?|neq?|lor|vee|[lg]t|not)\b|[≤≥]")
LONGEST = 1000
"""The most characters in an answer. It bounds the time that any pattern here takes."""


def tidied(text: str) -> str:
    """Without fonts, spacing, dollar signs and the delimiters of mathematics."""
    return _rewritten(_REPEATING.sub(_as_fraction, text), _TIDYING).strip()


def flattened(text: str) -> str:
    """Tidy text, with fractions and powers of ten in the forms that `NUMBER` reads."""
    return _rewritten(text, _FLATTENING)


def without_unit(text: str) -> str:
    return _UNIT.sub("", text.rstrip(". ")).rstrip()


def sole_number(text: str) -> Fraction | None:
    """The value of text that is one number, but for a name, a currency, a unit or a percent."""
    if len(text) > LONGEST or _ALTERNATIVES.search(text := tidied(text)):
        return None
    if contradicts_itself(text):
        return None
    if named := _NAMED.match(text) or _LABEL.match(text):
        text = text[named.end() :].strip()
    text = without_unit(flattened(text)).lstrip(f"{CURRENCY}+ ").rstrip(f"{CURRENCY}%°. ")
    if re.fullmatch(r"-?[1-9]\d{0,2}(?: \d{3})+(?:\.\d+)?", text):
        text = text.replace(" ", "")
    if text[:1] + text[-1:] in ("()", "{}") and "," not in text:  # (12,102) is a pair.
        text = text[1:-1].strip()
    found = NUMBER.fullmatch(text)
    return None if found is None else value_of(found)


def contradicts_itself(tidy: str) -> bool:
    """Such as x = 3 = 5. Decimals may have been rounded, so only whole numbers count."""
    sides = (side.strip() for side in tidy.split("="))
    return len({side for side in sides if re.fullmatch(r"-?(?:0|[1-9]\d*)", side)}) > 1


def value_of(found: re.Match[str]) -> Fraction | None:
    if len(found[0]) > LONGEST:
        return None
    size = Fraction(found["digits"].replace(",", "")) * Fraction(f"1e{found['exponent'] or 0}")
    size += int(found["whole"] or 0)
    for scale in re.findall(_SCALE, found["scales"].lower()):
        size *= _SCALES[scale]
    return -size if found["sign"] else size


def is_upright(text: str) -> bool:
    """Whether any of it is set as text, and so is not made of variables."""
    return bool(re.search(_FONT, text))


def _as_fraction(repeating: re.Match[str]) -> str:
    whole, fixed, period = repeating.groups()
    value = Fraction(f"0{whole}.{fixed}0")
    value += Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(fixed))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _rewritten(text: str, rules: tuple[tuple[str, str], ...]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text
