"""The range and a sample of each field, without undeclared fill values."""

import dataclasses
import functools

import numpy as np

from lvdask.datamodel.missing import find_fill_values, mask_values
from lvdask.volumes import graphs
from lvdask.volumes.bins import ValueSample
from lvdask.volumes.fields import Fields


def sample_valid_values(fields: Fields, seed: int) -> ValueSample:
    """Sample `fields` without their fill values, which then lie outside the bins.

    A field is read again only if its minimum or maximum is a conventional fill code.
    """
    value_sample = graphs.sample_values(fields, seed)
    low, high, sample = (
        value_sample.low.copy(),
        value_sample.high.copy(),
        value_sample.sample.copy(),
    )
    for k in range(len(fields.arrays)):
        compute_range = functools.partial(_compute_range, fields, k, seed)
        fill_values, low[k], high[k] = find_fill_values(low[k], high[k], compute_range)
        sample[k, np.isin(sample[k], fill_values)] = np.nan
    return dataclasses.replace(value_sample, low=low, high=high, sample=sample)


def _compute_range(
    fields: Fields, index: int, seed: int, excluded_values: list[float]
) -> tuple[float, float]:
    masked = mask_values(fields.arrays[index], excluded_values)
    value_sample = graphs.sample_values(dataclasses.replace(fields, arrays=[masked]), seed)
    return value_sample.low[0], value_sample.high[0]
