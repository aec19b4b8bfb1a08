"""Typesets the docstrings' Unicode formulas as MathML, which browsers draw with no script.

Every symbol keeps its place in reading order, and a quotient keeps its slash. Only scripts and
roots change the layout. So if a formula's edge is misjudged, a word gets the wrong font, and the
meaning stays. Text that does not parse as a formula is left as it is.
"""

import re
from collections.abc import Callable, Iterator
from html import escape

_SUBSCRIPTS = dict(zip("₀₁₂₃₄₅₆₇₈₉ₙₜᵢⱼₖ₊₋₌", "0123456789ntijk+−=", strict=True))
_SUPERSCRIPTS = dict(zip("¹²³ᵏᵐᵀᵗᵘⁿ⁻", "123kmTtun−", strict=True))
_BAR = "\N{COMBINING MACRON}"
_GREEK = "[Α-ΡΤ-Ωα-ω]"  # Σ is an operator.
_WORD = "[A-Za-zÀ-ÖØ-öø-ÿ][A-Za-zÀ-ÖØ-öø-ÿ0-9]*"
# An underscore before one last letter, or after one first letter, starts a subscript.
_NAME = (
    rf"[A-Za-z](?=_)|{_WORD}(?:_[A-Za-z][A-Za-z0-9]+|-[A-Za-z]+|\.[a-z_]{{2,}})*(?:'s\b)?|{_GREEK}"
)
_NUMBER = r"\d+(?:\.\d+)?(?:e-\d+)?"
_TOKEN = re.compile(rf"`[^`]+`|{_NUMBER}|{_NAME}|\s+|.")
_BINARY = frozenset("=+−·×/±<>≤≥←‖")
_SIGNS = frozenset("−±")
_BRACKETS = {"(": ")", "[": "]", "|": "|"}
_PREFIXES = frozenset(("log", "ln", "tanh", "max", "min", "Σ"))
"""Functions that need no brackets, as in log π."""
_SHOWS_MATHS = re.compile(
    rf"{_GREEK}|[Σ−·×±½√≤≥←‖^{''.join(_SUBSCRIPTS | _SUPERSCRIPTS)}]|\b[A-Za-z]'?_[\w{{]"
    r"|\b(?:exp|log|softmax|clip|min|max)\(|\b[A-Z]'(?!\w)|^\|\w\|$"
    rf"|{_BAR}|\b(?:[A-Za-z]|KL) [=+<] "
)


class _NotAFormulaError(Exception):
    pass


class _Parser:
    """Recursive descent over tokens. Spaces are tokens, as they tell a sign from a subtraction."""

    def __init__(self, tokens: list[str], start: int) -> None:
        self.tokens, self.at = tokens, start

    def expression(self, *, in_call: bool = False) -> str:
        parts = [self._product(in_call)]
        while more := self._attempt(lambda: self._operator() + self._product(in_call)):
            parts.append(more)
        return "".join(parts)

    def _peek(self, ahead: int = 0) -> str:
        return "".join(self.tokens[self.at + ahead : self.at + ahead + 1])

    def _take(self, wanted: str | None = None) -> str:
        token = self._peek()
        if not token or wanted not in (None, token):
            raise _NotAFormulaError
        self.at += 1
        return token

    def _space(self) -> bool:
        return self._peek().isspace() and bool(self._take())

    def _attempt(self, rule: Callable[[], str]) -> str:
        start = self.at
        try:
            return rule()
        except _NotAFormulaError:
            self.at = start
            return ""

    def _operator(self) -> str:
        before, symbol, after = self._space(), self._take(), self._space()
        if symbol not in _BINARY or before != after:
            raise _NotAFormulaError
        tight = ' lspace="0.1em" rspace="0.1em"' if symbol in "/‖" else ""
        return f'<mo stretchy="false"{tight}>{_literal(symbol)}</mo>'

    def _product(self, in_call: bool) -> str:
        """Factors side by side. Spaces may part them after a prefix, or among a call's words."""
        sign = f'<mo form="prefix">{self._take()}</mo>' if self._peek() in _SIGNS else ""
        parts: list[str] = []
        while True:
            first, follows = self._peek(), bool(parts)
            factor = self._attempt(lambda follows=follows: self._factor(is_argument=follows))
            if not factor:
                break
            parts.append(factor)
            is_prefix = first in _PREFIXES or (first == "mean" and "<msub>" in factor)
            if (is_prefix or in_call) and self._peek().isspace() and self._factor_follows():
                self._space()
                parts.append('<mspace width="0.2em"></mspace>')
        if not parts:
            raise _NotAFormulaError
        return f"<mrow>{sign}{''.join(parts)}</mrow>"

    def _factor_follows(self) -> bool:
        ahead = _Parser(self.tokens, self.at + 1)
        return bool(ahead._attempt(ahead._factor))

    def _factor(self, *, is_argument: bool = False) -> str:
        if is_argument and self._peek() == "|" and not self.tokens[self.at - 1].isspace():
            raise _NotAFormulaError  # It closes an absolute value.
        base, below, above = self._atom(is_argument), "", ""
        while mark := self._peek():
            if mark in _SUBSCRIPTS:
                below += _in_script(_SUBSCRIPTS[self._take()])
            elif mark in _SUPERSCRIPTS:
                above += _in_script(_SUPERSCRIPTS[self._take()])
            elif mark == _BAR:
                base = f'<mover accent="true">{base}<mo stretchy="false">¯</mo></mover>'
                self._take()
            elif mark == "'":
                self._take()
                above += '<mo class="prime" lspace="0" rspace="0">′</mo>'
            elif mark == "_":
                below += self._script("{", "}")
            elif mark == "^":
                above += self._script("(", ")")
            else:
                break
        scripts = "".join(f"<mrow>{script}</mrow>" for script in (below, above) if script)
        tag = f"m{'sub' * bool(below)}{'sup' * bool(above)}"
        return f"<{tag}>{base}{scripts}</{tag}>" if scripts else base

    def _script(self, opening: str, closing: str) -> str:
        self._take()
        if self._peek() == opening:
            self._take()
            script = self.expression()
            self._take(closing)
            return script
        sign = f'<mo form="prefix">{self._take()}</mo>' if self._peek() in _SIGNS else ""
        token = self._take()
        is_two_indices = re.fullmatch("[ijk]{2}", token)
        return sign + "".join(map(_symbol, token if is_two_indices else [token]))

    def _atom(self, is_argument: bool = False) -> str:
        token = self._take()
        if token == "√":
            return f"<msqrt>{self._factor()}</msqrt>"
        if token not in _BRACKETS:
            return _symbol(token)
        parts = [self.expression(in_call=is_argument)]
        while self._peek() == ",":
            self._take()
            self._space()
            parts += ["<mo>,</mo>", self.expression(in_call=is_argument)]
        closing = self._take(_BRACKETS[token])
        return f"<mrow>{_fence(token)}{''.join(parts)}{_fence(closing)}</mrow>"


def _literal(text: str) -> str:
    """Markdown reads the text between MathML's tags, so its punctuation goes as entities."""
    return re.sub(r"[_*|\[\]`\\]", lambda mark: f"&#{ord(mark[0])};", escape(text))


def _fence(bracket: str) -> str:
    return f'<mo stretchy="false" lspace="0" rspace="0">{_literal(bracket)}</mo>'


def _in_script(letter: str) -> str:
    return f'<mo lspace="0" rspace="0">{letter}</mo>' if letter in _BINARY else _symbol(letter)


def _symbol(token: str) -> str:
    if re.fullmatch(f"{_NUMBER}|½", token):
        return f"<mn>{token}</mn>"
    if re.fullmatch(_NAME, token):
        return f"<mi>{_literal(token)}</mi>"
    if token in ("Σ", "…"):
        return f'<mi mathvariant="normal">{token}</mi>'
    if re.fullmatch("`.+`", token):
        return f'<mtext class="code">{_literal(token[1:-1])}</mtext>'
    raise _NotAFormulaError


def pieces(text: str, *, displayed: bool = False) -> Iterator[tuple[str, str | None]]:
    """All of `text` in order: each formula with its MathML, and each other token with None.

    In prose a formula needs a symbol that prose lacks. A `displayed` line that parses whole
    needs none.
    """
    tokens, start = _TOKEN.findall(text), 0
    while start < len(tokens):
        parser = _Parser(tokens, start)
        mathml = parser._attempt(parser.expression)
        source = "".join(tokens[start : parser.at])
        is_whole_line = displayed and source == text and not source.startswith("`")
        if mathml and (is_whole_line or _SHOWS_MATHS.search(re.sub("`.*?`", "c", source))):
            label = _literal(" ".join(source.split()))
            yield source, f'<math alttext="{label}">{mathml}</math>'
            start = parser.at
        else:
            yield tokens[start], None
            start += 1
