"""`Namespace` asks nothing of an engine beyond the array API standard."""

import inspect

import array_api_strict
import pytest

from rlnn_core.engine.namespace import Namespace

NAMES = [x for x in (*Namespace.__annotations__, *vars(Namespace)) if not x.startswith("_")]


@pytest.mark.parametrize("name", NAMES)
def test_the_standard_has_each_member_and_takes_its_arguments(name):
    theirs, kind = getattr(array_api_strict, name), Namespace.__annotations__.get(name)
    if kind is object:
        assert isinstance(theirs, type(array_api_strict.float32))
        return
    _, *ours = inspect.signature(
        kind.__call__ if kind else vars(Namespace)[name]
    ).parameters.values()
    named = {x.name: None for x in ours if x.kind is x.KEYWORD_ONLY}
    inspect.signature(theirs).bind(*[None] * (len(ours) - len(named)), **named)
