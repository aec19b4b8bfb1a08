"""Which reward suits a task's answers, where none is set."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from rlnn_core.errors import DataError
from rlnn_core.language.data.examples import Example
from rlnn_core.language.rewards.answers import marked
from rlnn_core.language.rewards.equivalence import is_maths

# Loosely, so that a number with a decimal comma is refused, and not read as a list.
_DECIMAL = re.compile(r"[-−+$€£ ]*[.,]?\d(?:[.,' ]?\d)*(?:[eE][-+]?\d+)?[%$€£. ]*")
_LIST = re.compile(r"[^,(\[]+(?:,[^,]+)+")
_log = logging.getLogger("rlnn")


def suited_to(examples: Sequence[Example]) -> str:
    """Plain numbers get `numeric`, as `math` would let "12 + 5" answer "What is 12 + 5?"."""
    given = _answers(examples)
    if all(_DECIMAL.fullmatch(answer) for answer in given):
        return "numeric"
    formulas = sum(count for answer, count in given.items() if is_maths(answer))
    if 2 * formulas < given.total():
        return "exact_match"
    if 2 * sum(count for answer, count in given.items() if _LIST.fullmatch(answer)) > given.total():
        _log.warning(
            "most answers are lists, which the math reward takes in any order; "
            "if the order counts, set rewards=exact_match"
        )
    return "math"


def first_release_choice(examples: Sequence[Example]) -> str:
    """What rlnn 0.1.0 chose, which a run that it made must keep."""
    given = _answers(examples)
    numbers = sum(n for answer, n in given.items() if re.fullmatch(r"\W*\d[\W\d]*", answer))
    return "numeric" if 2 * numbers > given.total() else "exact_match"


def _answers(examples: Sequence[Example]) -> Counter[str]:
    given: Counter[str] = Counter()
    for answer, count in Counter(example.answer for example in examples).items():
        if answer is not None:
            given[marked(answer)] += count
    if not given:
        raise DataError(
            f"{examples[0].place}: there is no column of answers among "
            f"{', '.join(examples[0].columns)}; name one answer, or set answer_column or rewards"
        )
    return given
