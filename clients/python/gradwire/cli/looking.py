"""The commands that only read."""

import csv
import json
import sys
import time
from typing import Annotated, Any

import typer

import gradwire
from gradwire.cli import output
from gradwire.cli.options import AsJson, Name, Url
from gradwire.cli.sessions import opened

_OF_METRICS = ("metrics", "evaluation")
_FORMULA_STARTS = ("=", "+", "-", "@")

After = Annotated[int | None, typer.Option(min=0, help="Only versions above this one.")]


def ls(
    search: Annotated[str | None, typer.Argument(help="List only names that hold this.")] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """List sessions."""
    with gradwire.Client(url) as client:
        sessions = client.sessions(search=search)
    if as_json:
        output.as_json(sessions)
    elif not sessions:
        output.note(f"no name holds {search!r}" if search else "no sessions yet; try `gradwire demo`")
    else:
        headings = ["NAME", "OPTIMIZER", "FEDERATION", "VERSION", "PARAMETERS", "SIZE", "UPDATED"]
        output.table(headings, map(_session_row, sessions))


def _session_row(session: dict[str, Any]) -> list[Any]:
    return [
        session["name"],
        "(damaged)" if session.get("damaged") else session["optimizer"],
        session["mode"],
        session["version"],
        session["parameter_count"],
        output.size(session["state_bytes"]),
        f"{output.duration(time.time() - session['updated'])} ago",
    ]


def show(name: Name, as_json: AsJson = False, url: Url = None) -> None:
    """Describe a session: its counters, settings, open round and tensors."""
    with opened(url, name) as session:
        status = session.status()
    if as_json:
        output.as_json(status)
        return
    tensors = status["tensors"]
    facts = {
        **{key: status[key] for key in ("name", "version", "step")},
        "created": output.moment(status["created"]),
        "size": f"{status['parameter_count']:,} parameters; {output.size(status['state_bytes'])} with state",
        **status["settings"],
        # The tensors' table shows what these patterns matched.
        **dict.fromkeys(("buffers", "default_buffers", "frozen")),
        "metadata": sorted(status["settings"]["metadata"] or ()),  # Its values may be whole files.
        "round": status.get("round") and _round(status["round"]),
        "privacy": status.get("privacy"),
    }
    output.table(["", ""], ([key, output.shown(v)] for key, v in facts.items() if v not in (None, [], {})))
    if tensors:
        print()
        output.table(
            ["TENSOR", "DTYPE", "SHAPE", "ROLE"],
            ([name, tensor["dtype"], tensor["shape"], _role(tensor)] for name, tensor in tensors.items()),
        )


def _round(open_round: dict[str, Any]) -> dict[str, Any]:
    shown = {key: open_round[key] for key in ("number", "received", "quorum", "clients", "missing")}
    return shown | {"deadline": open_round["deadline"] and output.moment(open_round["deadline"])}


def _role(tensor: dict[str, Any]) -> str:
    if tensor["frozen"]:
        return "frozen"
    if tensor["buffer"]:
        return "buffer"
    return "parameter" if tensor["group"] is None else f"group {tensor['group']}"


def history(name: Name, after: After = None, as_json: AsJson = False, url: Url = None) -> None:
    """Print a session's history as CSV, one version a row."""
    with opened(url, name) as session:
        records = session.history(after=after)
    if as_json:
        output.as_json(records)
    else:
        _write_csv(records, ("version", "step", "time", "lr", "gradient_norm"))


def evaluations(name: Name, after: After = None, as_json: AsJson = False, url: Url = None) -> None:
    """Print each site's evaluations and training metrics as CSV."""
    with opened(url, name) as session:
        records = session.evaluations(after=after)
    if as_json:
        output.as_json(records)
    else:
        _write_csv(records, ("version", "kind", "client", "time", "weight"))


def events(name: Name, as_json: AsJson = False, url: Url = None) -> None:
    """List who did what to a session, and when."""
    with opened(url, name) as session:
        trail = session.events()
    if as_json:
        output.as_json(trail)
        return
    rows = []
    for event in trail:
        del event["id"]
        event.pop("settings", None)  # `show` has the present ones, and `--json` these.
        known = [output.moment(event.pop("time")), event.pop("by"), event.pop("type")]
        rows.append([*known, output.shown({key: value for key, value in event.items() if value is not None})])
    output.table(["TIME", "BY", "EVENT", "DETAILS"], rows)


def _write_csv(records: list[dict[str, Any]], first_columns: tuple[str, ...]) -> None:
    # The prefix keeps a metric called `lr` apart from the rate, and any metric's name from being a formula.
    rows = [
        {key: _cell(value) for key, value in record.items() if key not in _OF_METRICS}
        | {f"{kind}.{key}": value for kind in _OF_METRICS for key, value in record.get(kind, {}).items()}
        | {"time": output.moment(record["time"], "milliseconds")}
        for record in records
    ]
    columns = list(dict.fromkeys([*first_columns, *(key for row in rows for key in row)]))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([row.get(column) for column in columns] for row in rows)


def _cell(value: Any) -> Any:
    """A value that a spreadsheet will not run, even one that splits lines at semicolons."""
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    parts = output.printable(value).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part for part in parts)


def workers(as_json: AsJson = False, url: Url = None) -> None:
    """List the live workers."""
    with gradwire.Client(url) as client:
        alive = client.workers()
    if as_json:
        output.as_json(alive)
    elif not alive:
        output.note("no worker is alive; start one with `gradwire worker`")
    else:
        headings = ["WORKER", "DEVICE", "MEMORY", "SESSIONS", "QUEUE", "BATCH", "HEARTBEAT"]
        output.table(headings, map(_worker_row, alive))


def _worker_row(worker: dict[str, Any]) -> list[Any]:
    return [
        worker["id"],
        worker["device"],
        f"{output.size(worker['resident_bytes'])} of {output.size(worker['memory_bytes'])}",
        worker["sessions"],
        worker["queue_depth"],
        round(worker["batch_size"], 1),
        f"{worker['heartbeat_age_s']:.1f} s ago",
    ]


def storage(as_json: AsJson = False, url: Url = None) -> None:
    """Show the room that is left, in Redis and on disk."""
    with gradwire.Client(url) as client:
        room = client.storage()
    if as_json:
        output.as_json(room)
        return
    sizes = {key.removesuffix("_bytes"): value for key, value in room.items() if key.endswith("_bytes")}
    rows = [[key, "no known limit" if value is None else output.size(value)] for key, value in sizes.items()]
    output.table(["", ""], [["blobs", room["blobs"]], *rows])
