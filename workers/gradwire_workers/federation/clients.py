"""How clients are named and counted."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

MOST_CLIENTS = 100_000


def _as_text(name: Any) -> Any:
    return str(name) if type(name) is int else name


ClientName = Annotated[str, Field(min_length=1, max_length=200), BeforeValidator(_as_text)]
Cohort = Annotated[list[ClientName], Field(max_length=MOST_CLIENTS)]
Clients = Annotated[int, Field(ge=1, le=MOST_CLIENTS)]
