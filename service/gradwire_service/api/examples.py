"""What the API reference fills in. Each example works as it stands, and touches only sessions of its own."""

from typing import Any

# No guide uses this name, so nobody's real session is likely to have it.
_SESSION = "api-example"
_PATH = {"name": _SESSION, "label": "best"}
# Creating again is harmless.
_QUERIES: dict[str, dict[str, Any]] = {
    "create_session": {"if_exists": "keep"},
    "fork_session": {"if_exists": "keep"},
    "revoke_tokens": {"client": "site-a"},
}
_BODIES: dict[str, dict[str, Any]] = {
    "create_session": {
        "optimizer": {"name": "adam", "lr": 0.1},
        "parameters": {"w": [1, 2]},
        # Only the federated examples need this. In this mode, a session takes plain steps as well.
        "federation": {"mode": "buffered", "quorum": 2},
    },
    "configure_session": {"lr_scale": 0.5},
    "report_metrics": {"metrics": {"accuracy": 0.9}},
    "fork_session": {"name": f"{_SESSION}-fork"},
    "step": {"gradients": {"w": [0.5, -1]}, "metrics": {"loss": 2.5}},
    "set_parameters": {"parameters": {"w": [1, 2]}},
    "read": {"names": ["w"]},
    "contribute": {"client": "site-a", "base_version": 0, "deltas": {"w": [0.1, -0.1]}, "weight": 100},
    "report_evaluation": {"client": "site-a", "version": 0, "metrics": {"accuracy": 0.9}, "weight": 100},
    "steer_round": {"action": "abandon"},
    "create_token": {"client": "site-a", "expires_in_s": 600},
    "keep_version": {"extra": {"accuracy": 0.9}},
    "rewind": {"version": "best"},
}

DESCRIPTION = (
    f"The examples work from top to bottom, on a session called `{_SESSION}` that the first one creates. "
    "It is federated only so that it can take contributions too; for plain steps, leave `federation` out. "
    "The routes under `/secure` have no examples: their messages need keys, which the SDK's `rounds()` makes."
)


def add_to(operation: dict[str, Any]) -> None:
    """Gives an operation of the OpenAPI document its examples. Swagger UI would otherwise invent them."""
    name = operation["operationId"]
    given = {"path": _PATH, "query": _QUERIES.get(name, {}), "header": {}}
    for parameter in operation["parameters"]:
        if parameter["name"] in given[parameter["in"]]:
            parameter["example"] = given[parameter["in"]][parameter["name"]]
    if name in _BODIES:
        operation["requestBody"]["content"]["application/json"]["example"] = _BODIES[name]
