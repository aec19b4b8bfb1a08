"""Tracing a failure to an earlier one that explains it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from rlnn_conformance.blocks import FUNCTION_OF
from rlnn_conformance.running.report import Report, Result
from rlnn_conformance.specs import SPECS

_VALUES, _GRADIENTS = "values_match_oracle", "gradients_match_oracle"
_CONSTANTS = "constants_get_no_gradient"
# A wrong formula cannot break these, as they compare a function with itself or with no value.
_WHATEVER_THE_VALUES = frozenset(
    {
        _CONSTANTS,
        "inputs_are_left_unchanged",
        "memory_layout_changes_nothing",
        "flags_may_be_numbers",
        "mismatched_shapes_are_refused",
        "counted_nan_shows",
        "nan_stays_in_its_episode",
    }
)
_FOLLOWS = {
    "masked_values_change_no_gradient": "masked_values_change_nothing",
    "ruled_out_logits_change_no_gradient": "ruled_out_logits_change_nothing",
    "extra_padding_changes_nothing": "masked_values_change_nothing",
    "counts_of_zero_and_one_in_gradients": "a_count_of_one",
    "huge_log_ratios_in_gradients": "huge_log_ratios",
    "any_split_gives_the_whole_gradient": "any_split_equals_the_whole",
    "half_precision_is_widened": "dtype_and_device_are_kept",
    "float64_is_kept": "dtype_and_device_are_kept",
    "unscored_samples_are_left_out": "missing_is_not_zero",
    "compiled_equals_eager": _GRADIENTS,
}


def traced(results: Iterable[Result]) -> tuple[Result, ...]:
    """`results`, where each that another's failure explains has that one's cause."""
    results = tuple(results)
    unexplained = {result.check: result for result in results if result.cause == result.check}

    def root(result: Result) -> Result:
        for suspect in filter(None, map(unexplained.get, _suspects(result))):
            if suspect is not result and suspect.status in ("failed", result.status):
                return root(suspect)
        return result

    return tuple(
        replace(result, cause=root(result).cause) if result.check in unexplained else result
        for result in results
    )


def extended(report: Report, newest: Result) -> Report:
    """`report` with one more result, traced as far as those before it allow."""
    results = (*report.results, newest)
    return replace(report, results=traced(results) if newest.cause else results)


def _suspects(result: Result) -> Iterator[str]:
    """The checks whose failure would make this one fail too, the most basic first."""
    subject, _, promise = result.check.partition(".")
    yield "engine.conversions_keep_values"
    if subject not in SPECS:
        return
    if result.level == "gradients":
        yield "engine.stop_gradient_stops_it"
    if promise not in _WHATEVER_THE_VALUES:
        if "scan" in SPECS[subject].traits:
            yield "engine.scan_kernel_equals_the_default"
        yield f"{subject}.{_VALUES}"
        if result.level == "gradients":
            yield f"{subject}.{_GRADIENTS}"
    if promise in _FOLLOWS:
        yield f"{subject}.{_FOLLOWS[promise]}"
    if subject in FUNCTION_OF:
        yield f"{FUNCTION_OF[subject]}.{promise}"
