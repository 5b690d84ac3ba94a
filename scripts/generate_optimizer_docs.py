"""Writes docs/optimizers.md from the rules and schedules: `python scripts/generate_optimizer_docs.py`."""

import inspect
import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from gradwire_workers.rules import Rule, Schedule, catalog, resolve, schedule_catalog
from gradwire_workers.rules.registry import CONVENTIONS, RULES, SCHEDULES

PAGE = Path(__file__).resolve().parents[1] / "docs" / "optimizers.md"

INTRODUCTION = """\
# Optimizers and schedules

<!-- Generated from the code by scripts/generate_optimizer_docs.py. -->

```json
{"optimizer": {"name": "adamw", "preset": "optax", "lr": 0.001, "betas": [0.9, 0.95]},
 "schedule":  {"name": "cosine", "steps": 10000, "warmup_steps": 500}}
```

Libraries that offer the same optimizer often compute different numbers. A `preset` picks one source's
formula and defaults, by filling in the settings that you leave out. Hyperparameters carry torch's names
under every preset. `ruder` is Sebastian Ruder's "An overview of gradient descent optimization
algorithms", `torch_optimizer` is the package of that name, `authors` is the code that a rule's authors
published, and `paper` is the paper of a federated rule.
Where a source has no default rate, as optax mostly has not, the tables show the one used here.

In the formulas θ is a parameter, g its gradient and t the number of the update, from 1. State starts at
0 unless a setting says otherwise. Before its rule sees it, g is clipped by value, clipped by norm, given
noise, negated for `maximize` and given weight decay, in that order. In a federated round, g is the
negated mean delta.

In float64, each element follows its preset's source to 1e-5 of the distance that it moved; for torch's
Muon that holds once torch's rounding to bfloat16 is taken out. NumPy, Numba and CUDA give the same bits,
except where a rule says otherwise. Results too small for a normal float are stored as 0.

![The classic rules on the Beale function and on a saddle](images/race.png)

`python examples/race.py` draws this through the service. Each rule has a rate of its own, so the picture
shows behaviour and is no ranking."""

AVERAGES = """\
## Averaged weights

The session setting `"ema": {"decay": 0.999}`, or `"ema": 0.999`, keeps a running average under any rule:

```text
average = decay·average + (1 − decay)·θ        after each update of a tensor
```

It starts at θ after the tensor's first update, as torch's `AveragedModel` does. It takes as much memory as
the masters, and moves in the update's own pass; a sparse step takes one more pass, over the whole table.
Checkpoints, forks and kept versions hold it. A new `decay` goes on from it, and `null` drops it.

`GET /parameters?averaged=true` returns the average. Without `ema` it returns the weights that a
schedule-free rule evaluates, and with neither it gets 409. Buffers, and tensors that have had no step, come
as they are. A site's token may not read it, since it would give away earlier versions.

```python
import gradwire

with gradwire.Client() as client:
    session = client.create("smooth", optimizer={"name": "sgd", "lr": 1}, ema=0.75, parameters={"w": 10})
    session.step({"w": 2})
    session.step({"w": 4})
    assert session.parameters(averaged=True)["w"] == 0.75 * 8 + 0.25 * 4
    assert session.parameters()["w"] == 4
```

Reading it changes nothing, so training goes on from `parameters()`. The
[torch and JAX adapters](pytorch.md#averaged-weights) have `averaged()`."""

CAUTION = """\
### The cautious option

`"cautious": true` (Liang et al. 2024) works with each rule whose table lists it, which are those with
momentum. An element moves only if its step goes against its gradient. The others stay, and the steps that
remain are divided by their share of the tensor, or by 0.001 if that is more. Decoupled weight decay and the
state are as without it. It works on whole tensors, so it takes no sparse rows."""

ADDING = """\
## Adding a rule

Your own rule can be a [plug-in](plugins.md), with no fork. To add one to gradwire itself,
put one class in a new file under `workers/gradwire_workers/rules/optimizers/`; `lion.py` is a short
example. It gives its `names` and presets, its settings as fields, its `state`, the `scalars` of each
step, and `update` in elementwise NumPy, from which the Numba loop and the CUDA kernel are traced. A rule
that needs norms or sums adds `stages`, as `lamb.py` and `prodigy.py` do.
Then add a row to `tests/workers/rules/table.py` and run `python scripts/generate_optimizer_docs.py`."""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _code(*names: str) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _value(value: Any) -> str:
    return json.dumps(value).replace('"', "").replace("e-0", "e-")


def _described(kind: type) -> Iterator[str]:
    """A class's docstring, whose second paragraph is its formula."""
    summary, formula, *notes = inspect.cleandoc(kind.__doc__ or "").split("\n\n")
    yield from (summary, f"```text\n{textwrap.dedent(formula)}\n```", *notes)


def _common(base: type[Rule | Schedule]) -> str:
    fields = {name: field for name, field in base.model_fields.items() if field.description}
    return _table(["Setting", "Meaning"], ([_code(name), str(f.description)] for name, f in fields.items()))


def _defaults(entry: dict[str, Any]) -> str:
    """Each preset's settings, without those that only repeat the preset's conventions."""
    presets = entry["presets"]
    usual = {name: field.default for name, field in Rule.model_fields.items()}
    rows = [
        [_code(field), *(_value(settings[field]) for settings in presets.values())]
        for field in next(iter(presets.values()))
        if field not in ("name", "preset")
        and (
            field == "lr"
            or field not in usual
            or any(own[field] != (usual | CONVENTIONS.get(p, {}))[field] for p, own in presets.items())
        )
    ]
    return _table([f"**{entry['name']}**", *presets], rows)


def _rules() -> Iterator[str]:
    entries = {entry["name"]: entry for entry in catalog() if entry["name"] in RULES}
    kinds = sorted({kind for kind, _ in RULES.values()}, key=lambda kind: kind.__name__.lower())
    yield "## Rules"
    yield _table(
        ["Name", "What it is", "Presets, the default first"],
        (
            [f"[`{name}`](#{RULES[name][0].__name__.lower()})", entry["summary"], ", ".join(entry["presets"])]
            for name, entry in entries.items()
        ),
    )
    yield "Every rule has these settings:"
    yield _common(Rule)
    yield "They default as follows, unless a rule's own table lists them:"
    presets = {
        preset: CONVENTIONS.get(preset, {}) for entry in entries.values() for preset in entry["presets"]
    }
    yield _table(
        ["Setting", *presets],
        (
            [_code(name), *(_value(own.get(name, field.default)) for own in presets.values())]
            for name, field in Rule.model_fields.items()
            if name not in ("name", "preset", "lr")
        ),
    )
    yield CAUTION
    for kind in kinds:
        yield f"### {kind.__name__}"
        yield from _described(kind)
        slots = resolve({"name": kind.names[0].name}).slots((2, 2))
        sparse = "" if kind.elementwise else " It works on whole tensors, so it takes no sparse rows."
        yield f"State at the defaults: {_code(*slots) or 'none'}.{sparse}"
        yield from (_defaults(entries[name.name]) for name in kind.names)


def _schedules() -> Iterator[str]:
    schemas = {entry["name"]: entry["schema"] for entry in schedule_catalog()}
    yield "## Schedules"
    yield "A schedule multiplies each group's rate by a factor. k counts the steps taken. All have these:"
    yield _common(Schedule)
    for kind in dict.fromkeys(SCHEDULES.values()):
        yield f"### {_code(*kind.names)}"
        yield from _described(kind)
        rows = [
            [_code(name), _value(field["default"]) if "default" in field else "required"]
            for name, field in schemas[kind.names[0]]["properties"].items()
            if name not in Schedule.model_fields
        ]
        if rows:
            yield _table(["Setting", "Default"], rows)


def render() -> str:
    return "\n\n".join([INTRODUCTION, *_rules(), AVERAGES, *_schedules(), ADDING]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
