"""`gradwire token`."""

from typing import Annotated, Any

import typer

from gradwire.cli import output
from gradwire.cli.options import AsJson, Name, Url
from gradwire.cli.sessions import opened


def token(
    name: Name,
    participant: Annotated[
        str | None, typer.Argument(metavar="[CLIENT]", help="Who the token is for. Without it, list them.")
    ] = None,
    expires_in_s: Annotated[float | None, typer.Option(help="Seconds until the new token ends.")] = None,
    weight: Annotated[float | None, typer.Option(help="Replaces whatever weight the client sends.")] = None,
    revoke: Annotated[bool, typer.Option("--revoke", help="Revoke all of the client's tokens.")] = False,
    revoke_id: Annotated[
        list[str] | None, typer.Option(help="Revoke the token with this id. It may be repeated.")
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Make, list or revoke the tokens of a federated session's participants."""
    revoking = revoke or bool(revoke_id)
    if revoke and participant is None:
        raise typer.BadParameter("--revoke needs the CLIENT whose tokens are to end.")
    for flag, value in (("--expires-in-s", expires_in_s), ("--weight", weight)):
        if value is not None and (revoking or participant is None):
            raise typer.BadParameter(f"{flag} is only for making a CLIENT's token.")
    with opened(url, name) as session:
        if revoking:
            for token_id in dict.fromkeys(revoke_id or ()):
                session.revoke_tokens(client=participant, id=token_id)
            if not revoke_id:
                session.revoke_tokens(client=participant)
            output.note("revoked")
        elif participant is not None:
            made = session.create_token(participant, expires_in_s=expires_in_s, weight=weight)
            if as_json:
                output.as_json(made)
            else:
                print(made["token"])
            output.note("It is shown only this once. The participant sets it as GRADWIRE_API_KEY.")
        elif as_json:
            output.as_json(session.tokens())
        else:
            output.table(["ID", "CLIENT", "CREATED", "EXPIRES", "WEIGHT"], map(_row, session.tokens()))


def _row(token: dict[str, Any]) -> list[Any]:
    times = [output.moment(token["created"]), output.moment(token["expires"])]
    return [token["id"], token["client"], *times, token["weight"]]
