"""All that a plug-in imports. The other modules of this package are not public."""

from gradwire_workers.federation.aggregators.base import AggregationMethod, Client
from gradwire_workers.federation.aggregators.weighted_sum import WeightedSum
from gradwire_workers.plugins.check import CheckFailed, check_rule
from gradwire_workers.rules.named import Decay, Fraction
from gradwire_workers.rules.parts import Cautious
from gradwire_workers.rules.rule import Name, Rule, Slot
from gradwire_workers.rules.stages import Across, Begin, Fused, Move, Norms, Sums
from gradwire_workers.runtime.schema import NonNegative, Positive

__all__ = [
    "Across",
    "AggregationMethod",
    "Begin",
    "Cautious",
    "CheckFailed",
    "Client",
    "Decay",
    "Fraction",
    "Fused",
    "Move",
    "Name",
    "NonNegative",
    "Norms",
    "Positive",
    "Rule",
    "Slot",
    "Sums",
    "WeightedSum",
    "check_rule",
]
