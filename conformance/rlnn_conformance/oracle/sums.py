"""Sums of balls, whose radii allow for any order of adding; and gradients, which need them."""

import math
from typing import TypeAlias

import numpy as np

from rlnn_conformance.oracle.balls import Ball
from rlnn_conformance.oracle.tables import Table

Axes: TypeAlias = int | tuple[int, ...] | None


def _wander(terms: Table | int, x: Ball) -> Table:
    """Relative to Σ|x|. The roundings of n additions add up like a random walk."""
    return np.asarray(x.rounding.relative * np.sqrt(terms) / 2)


def total(x: Ball, axis: Axes = None, *, keepdims: bool = False) -> Ball:
    sizes = np.abs(x.value)
    reach = sizes.sum(axis, keepdims=True)
    # A term too small to move the running sum may be lost whole, and such losses do not cancel.
    lost = np.where(sizes < reach * x.rounding.relative / 2, sizes, 0).sum(axis, keepdims=True)
    terms = x.value.size // max(reach.size, 1)
    radius = x.radius.sum(axis, keepdims=True) + _wander(terms, x) * reach + lost
    source = x, lambda g: g.broadcast_to(x.shape)
    kept = Ball(x.value.sum(axis, keepdims=True), radius, x.rounding, source)
    return kept if keepdims else kept.reshape(reach.squeeze(axis).shape)


def group_totals(x: Ball, labels: Table) -> Ball:
    """For each element, the total of those with its label. Labels count from 0."""

    def gathered(table: Table) -> Table:
        return np.asarray(np.bincount(labels.ravel(), table.ravel())[labels], float)

    wander = _wander(gathered(np.ones(x.shape)), x) * gathered(np.abs(x.value))
    return Ball(gathered(x.value), gathered(x.radius) + wander, x.rounding)


def matmul(a: Ball, b: Ball) -> Ball:
    """Of two matrices."""
    sizes, wander = np.abs(a.value), _wander(a.shape[1], a)
    carried = (a.radius + wander * sizes) @ np.abs(b.value) + sizes @ b.radius
    sources = (
        (a, lambda g: matmul(g, transposed(b.held))),
        (b, lambda g: matmul(transposed(a.held), g)),
    )
    return a.rounded(a.value @ b.value, carried, *sources)


def transposed(x: Ball) -> Ball:
    return x.moved(np.transpose, transposed)


def pick(x: Ball, places: Table) -> Ball:
    """One element of each line along the last axis."""
    places = places[..., None]

    def spread(g: Ball) -> Ball:
        return g.moved(lambda t: np.where(np.arange(x.shape[-1]) == places, t[..., None], 0.0))

    return x.moved(lambda t: np.take_along_axis(t, places, -1)[..., 0], spread)


def ahead(table: Table, steps: int = 1) -> Table:
    """What lies `steps` later along the last axis, and 0 past the end."""
    moved = np.zeros_like(table)
    moved[..., : max(table.shape[-1] - steps, 0)] = table[..., steps:]
    return moved


def _scan(x: Table, decay: Table) -> Table:
    x, decay = np.array(x), np.array(decay)
    for doubling in range(math.ceil(math.log2(max(x.shape[-1], 1)))):
        span = 2**doubling
        x[..., :-span] += decay[..., :-span] * x[..., span:]
        decay[..., :-span] *= decay[..., span:].copy()
    return x


def discounted(x: Ball, decay: Ball) -> Ball:
    """y_t = x_t + decay_t · y_{t+1} along the last axis, as a constant."""
    decay, unit = decay.broadcast_to(x.shape), x.rounding.relative
    value = _scan(x.value, decay.value)
    sizes = np.abs(value)
    each_step = x.radius + decay.radius * ahead(sizes) + unit * (np.abs(x.value) + sizes)
    # A difference of running sums is as exact as the largest of them.
    largest = sizes.max(axis=-1, keepdims=True, initial=0.0)
    return Ball(value, _scan(each_step, decay.value) + unit * largest, x.rounding)


def gradients(output: Ball, inputs: dict[str, Ball]) -> dict[str, Ball]:
    """Of a scalar, by backpropagation in balls."""
    found = {output: Ball(1.0, 0.0, output.rounding)}
    for ball in reversed(_history(output, {})):
        gradient = found.pop(ball) if ball.sources else output
        for source, pull in ball.sources:
            part = _unbroadcast(pull(gradient), source.shape)
            found[source] = found[source] + part if source in found else part
    return {k: found.get(x) or x.beside(np.zeros(x.shape)) for k, x in inputs.items()}


def _history(ball: Ball, seen: dict[Ball, None]) -> dict[Ball, None]:
    """Every ball that `ball` was made from, each after its own sources."""
    if ball not in seen:
        for source, _ in ball.sources:
            _history(source, seen)
        seen[ball] = None
    return seen


def _unbroadcast(gradient: Ball, shape: tuple[int, ...]) -> Ball:
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (len(gradient.shape) - len(shape)) + shape
    axes = tuple(i for i, size in enumerate(padded) if size == 1)
    return total(gradient, axes, keepdims=True).reshape(shape)
