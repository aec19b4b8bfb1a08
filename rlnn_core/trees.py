"""Nested tuples, lists and dicts of arrays, as the frameworks' transforms understand them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

Path: TypeAlias = tuple[str | int, ...]
"""The keys that lead to a branch."""


def map_leaves(fn: Callable[[Any], object], tree: object) -> Any:
    """`tree` with `fn` applied to everything that is not a tuple, list or dict."""
    if isinstance(tree, dict):
        return {key: map_leaves(fn, branch) for key, branch in tree.items()}
    if isinstance(tree, (tuple, list)):
        branches = [map_leaves(fn, branch) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    return fn(tree)


def named_leaves(tree: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its dotted path, such as `trajectory.rewards`."""
    if isinstance(tree, dict):
        branches = list(tree.items())
    elif isinstance(tree, (tuple, list)):
        branches = list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    else:
        yield name, tree
        return
    for key, branch in branches:
        yield from named_leaves(branch, f"{name}.{key}" if name else str(key))


def branch_at(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def join_leaves(fn: Callable[[list[Any]], object], trees: Sequence[object]) -> Any:
    """One tree of the shape that `trees` share, with `fn` of the leaves at each place."""
    columns = zip(*([leaf for _, leaf in named_leaves(tree)] for tree in trees), strict=True)
    joined = iter([None if column[0] is None else fn(list(column)) for column in columns])
    return map_leaves(lambda _: next(joined), trees[0])
