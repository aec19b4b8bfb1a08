"""`help()` explains each public class and names its arguments, and its repr says something."""

import enum
import inspect
import pydoc
import re

import pytest

import rlnn_conformance
import rlnn_core
import rlnn_torch
from rlnn_core import config, dataflow

PUBLIC = {
    f"{package.__name__}.{name}": member
    for package in (rlnn_core, config, dataflow, rlnn_torch, rlnn_conformance)
    for name in package.__all__
    if inspect.isclass(member := getattr(package, name))
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_class_explains_itself(name):
    kind = PUBLIC[name]
    text = pydoc.getdoc(kind)
    assert text
    assert not text.startswith(f"{kind.__name__}("), "this is the generated signature"
    if not (getattr(kind, "_is_protocol", False) or issubclass(kind, Exception | enum.Enum)):
        arguments = [x for x in inspect.signature(kind).parameters if not x.startswith("_")]
        assert [x for x in arguments if not re.search(rf"\b{x}\b", text)] == []
        assert kind.__repr__ is not object.__repr__


def test_reprs_say_what_an_object_holds():
    assert repr(rlnn_core.preset("sb3")).startswith("<rlnn preset for sb3 2.9.2: gae, whiten, ")
    agent = rlnn_torch.DQN("CartPole-v1", device="cpu")
    assert repr(agent) == "<DQN on torch (cpu), after 0 steps>"
    critic = rlnn_torch.QFunction(rlnn_torch.mlp(3, 2), learning_rate=0.5, device="cpu")
    assert repr(critic) == "<QFunction of q on torch (cpu), learning_rate=0.5>"
