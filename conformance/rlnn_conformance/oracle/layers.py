"""Layers that an engine may replace with a kernel."""

import math

from rlnn_conformance.oracle.tables import Index, Table, fill


def conv2d(images: Table, weight: Table, bias: Table, stride: int) -> Table:
    outputs, height, width, _ = weight.shape
    rows, columns = (
        (images.shape[1] - height) // stride + 1,
        (images.shape[2] - width) // stride + 1,
    )

    def response(at: Index) -> float:
        image, top, left, output = at[0], at[1] * stride, at[2] * stride, at[3]
        patch = images[image, top : top + height, left : left + width]
        return math.fsum((patch * weight[output]).flat) + float(bias[output])

    return fill((len(images), rows, columns, outputs), None, response)
