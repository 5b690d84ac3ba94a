"""Federated contributions, and steering the open round."""

from fastapi import Response
from pydantic import Field

from gradwire_service.api import schemas, submit
from gradwire_service.http.request import HttpRequest
from gradwire_service.http.routing import route
from gradwire_workers.contract import VERBS


class Contributed(schemas.Written):
    received: int | None = Field(
        description="The contributions to its round, this one included; null after a secret draw."
    )
    quorum: int | None = Field(description="How many close the round.")
    ignored: list[str] = Field(
        [], description="What was sent and is not used: frozen tensors, and more under privacy."
    )
    parameters: schemas.Tensors = Field({}, description="In elastic mode: the client's next parameters.")


@route("POST", "/v1/sessions/{name}/updates", {200: Contributed}, body=VERBS["contribute"])
async def contribute(request: HttpRequest) -> Response:
    """Contribute to a federated session

    Send one of `parameters`, `deltas` and `gradients`. Once it is answered, the contribution is durable.
    Then wait for the next version with `GET parameters?after=`.
    """
    return await submit.upload(request, "contribute")


@route("POST", "/v1/sessions/{name}/round", {200: schemas.Written}, body=VERBS["round"])
async def steer_round(request: HttpRequest) -> Response:
    """Close or abandon the open round, or set its cohort

    Abandoning drops the round's contributions and leaves the version as it is.
    """
    return await submit.run(request, "round")
