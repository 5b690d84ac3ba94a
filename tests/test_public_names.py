"""The names that other code may import. Removing one breaks its users, and adding one is a promise."""

import importlib

import pytest

PUBLIC = {
    "gradwire": """
        AsyncClient AsyncRound AsyncSession Client Label LocalClient Parameters Round Session local
        AlreadyContributed AlreadyExists Conflict Damaged Error Forbidden Invalid KeyReused MethodNotAllowed
        NoRoom NotFinite NotFound NotInCohort Overloaded Stale TooLarge TooSlow Unauthorized Unavailable
        BudgetSpent Gone MissingPlugin Rewound Unreadable UnsupportedMediaType""",
    "gradwire.torch": "Remote ServerRule Site buffers_of federated frozen_of load remote tensors_of",
    "gradwire.jax": "Remote flatten remote unflatten",
    "gradwire.optax": "Transformation remote",
    "gradwire.lightning": "Callback",
    "gradwire.transformers": "Callback",
    "gradwire_service.asgi": "Config Options app open_app",
    "gradwire_workers.contract": """
        VERBS ClientName Command Count FloatName Fork IfExists Payload Reply TensorLimits Verb catalog
        Averaged LabelName Version schedule_catalog""",
    "gradwire_workers.plugins": """
        Cautious Name Rule Slot Decay Fraction NonNegative Positive Across Begin Fused Move Norms Sums
        AggregationMethod Client WeightedSum CheckFailed check_rule""",
    "gradwire_workers.backends": "Array Backend Update select",
    "gradwire_workers.rules": """
        Progress Rule Schedule Slot catalog from_key resolve resolve_schedule schedule_catalog""",
    "gradwire_workers.federation.aggregators": "METHODS AggregationMethod",
}
CLIENT_METHODS = "close create optimizers restore restore_backup session sessions storage url workers"
SESSION_METHODS = """
    abandon_round backup checkpoint close_round configure create_token delete fork history load parameters
    read report revoke_tokens rounds save set_cohort set_parameters status step submit tokens
    evaluate evaluations events forget keep label rewind save_model versions"""


@pytest.mark.parametrize("name", PUBLIC)
def test_a_module_exports_these_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, each) for each in module.__all__)


@pytest.mark.parametrize("prefix", ["", "Async"])
@pytest.mark.parametrize(
    ("name", "methods"),
    [("Client", CLIENT_METHODS), ("Session", SESSION_METHODS), ("Round", "report submit")],
)
def test_both_clients_have_these_methods(prefix, name, methods):
    kind = getattr(importlib.import_module("gradwire"), prefix + name)
    assert [each for each in dir(kind) if not each.startswith("_")] == sorted(methods.split())
