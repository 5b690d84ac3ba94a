"""How clients are named and counted."""

from typing import Annotated

from pydantic import Field

MOST_CLIENTS = 100_000

ClientName = Annotated[str, Field(min_length=1, max_length=200)]
Cohort = Annotated[list[ClientName], Field(max_length=MOST_CLIENTS)]
Clients = Annotated[int, Field(ge=1, le=MOST_CLIENTS)]
