"""Aggregators that bad clients cannot move far, one a file. The mean is a running sum, and is not here."""

from gradwire_workers.federation.aggregators.base import AggregationMethod
from gradwire_workers.runtime.discovery import classes_by_name

METHODS = classes_by_name(__name__, AggregationMethod, first=("median", "trimmed_mean", "krum", "bulyan"))

__all__ = ["METHODS", "AggregationMethod"]
