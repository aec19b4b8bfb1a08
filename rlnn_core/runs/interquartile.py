"""The interquartile mean over seeds, with a bootstrap interval (Agarwal et al. 2021)."""

import numpy as np

from rlnn_core.arrays import HostArray

_RESAMPLES = 1000
_PERCENTILES = (2.5, 97.5)


def interquartile_mean(values: HostArray) -> HostArray:
    """Along the last axis, less the lowest and the highest quarter, each rounded down."""
    cut, count = values.shape[-1] // 4, values.shape[-1]
    return np.asarray(np.sort(values, axis=-1)[..., cut : count - cut].mean(axis=-1))


def summarised(table: HostArray) -> HostArray:
    """From [runs, steps], with NaN where a run has no value: the IQM, and its 95% interval."""
    result = np.full((3, table.shape[1]), np.nan)
    # The same runs are drawn at every step, so that the band is as smooth as the curves.
    draws = np.random.default_rng(0).random((_RESAMPLES, len(table)))
    for step, column in enumerate(table.T):
        if count := len(values := column[~np.isnan(column)]):
            result[:, step] = interquartile_mean(values)
        if count > 1:
            resampled = values[(draws[:, :count] * count).astype(int)]
            result[1:, step] = np.percentile(interquartile_mean(resampled), _PERCENTILES)
    return result
