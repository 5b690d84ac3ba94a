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

A *rule* is an optimizer algorithm. Libraries that offer the same rule often compute different numbers, so
a `preset` selects one source's formula and defaults. It fills in the settings that you leave out.
Hyperparameters have torch's names under every preset.

| Preset | Source |
| --- | --- |
| `torch`, `optax`, `keras`, `flower`, `torch_optimizer` | The library of that name |
| `ruder` | Sebastian Ruder's "An overview of gradient descent optimization algorithms" |
| `authors` | The code that the rule's authors published |
| `paper` | The paper that describes a federated rule |

Some sources have no default learning rate, as is the case for most of optax. The tables then show
gradwire's default.

In the formulas, θ is a parameter, g is its gradient, and t is the number of the update, counted from 1. η is
the learning rate, and λ is the weight decay. State starts at 0 unless a setting says otherwise. In a
federated round, g is the negated mean delta.

Before a rule sees g, the server applies these in order: clipping by value, clipping by norm, noise, negation
for `maximize`, and weight decay.

In float64, each element matches the preset's source to within 1e-5 of the distance that it moved. For torch's
Muon, that holds only without torch's rounding to bfloat16. NumPy, Numba and CUDA give the same bits, unless
a rule's section says otherwise. Subnormal results are stored as 0.

![The classic rules on the Beale function and on a saddle](images/race.png)

`python examples/race.py` draws this picture using the service. Each rule has its own learning rate, so the
picture shows how the rules behave and does not rank them."""

AVERAGES = """\
## Averaged weights

The session setting `"ema": {"decay": 0.999}`, or `"ema": 0.999`, keeps a running average of the weights. It
works with any rule:

```text
average = decay·average + (1 − decay)·θ        after each update of a tensor
```

- The average starts at θ after the tensor's first update, as in torch's `AveragedModel`.
- It takes as much memory as the stored parameters, which are float32 for a 16-bit model.
- It is updated in the same pass as the parameters. A sparse step needs an extra pass over the whole tensor.
- Checkpoints, forks and kept versions include it.
- Changing `decay` keeps the average so far. Setting `ema` to `null` drops it.

`GET /parameters?averaged=true` returns the average. Without `ema`, it returns a schedule-free rule's
evaluation weights. If the session has neither, the request gets 409. Buffers, and tensors that have had no
step, are returned unchanged. A site's token may not read the average, because it would reveal earlier
versions.

```python
import gradwire

with gradwire.Client() as client:
    session = client.create("smooth", optimizer={"name": "sgd", "lr": 1}, ema=0.75, parameters={"w": 10})
    session.step({"w": 2})
    session.step({"w": 4})
    assert session.parameters(averaged=True)["w"] == 0.75 * 8 + 0.25 * 4
    assert session.parameters()["w"] == 4
```

Reading the average changes nothing, so training continues from `parameters()`. The
[torch and JAX adapters](pytorch.md#averaged-weights) have `averaged()`."""

CAUTION = """\
### The cautious option

`"cautious": true` (Liang et al. 2024) updates only the elements whose step has the opposite sign to their
gradient. Those steps are divided by the fraction of the tensor's elements that move, or by 0.001 if that is
larger. Decoupled weight decay and the optimizer's state are not affected.

The rules with momentum have this option, and their tables list it. It works on whole tensors, so it does not
accept sparse rows."""

ADDING = """\
## Adding a rule

You can add your own rule as a [plug-in](plugins.md), without changing gradwire. To add one to gradwire
itself:

1. Write one class in a new file under `workers/gradwire_workers/rules/optimizers/`. `lion.py` is a short
   example.
2. Give it `names` with presets, its settings as fields, `state`, `scalars` and `update`.
   [Plug-ins](plugins.md#a-rule) describes each. Write `update` in elementwise NumPy, since the Numba loop and
   the CUDA kernel are generated from it.
3. If the rule needs norms or sums, add `stages`, as `lamb.py` and `prodigy.py` do.
4. Add a row to `tests/workers/rules/table.py`.
5. Run `python scripts/generate_optimizer_docs.py` to regenerate this page."""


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
    yield "Each preset gives them these defaults, unless a rule's own table says otherwise:"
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
        yield f"State with the default settings: {_code(*slots) or 'none'}."
        if not kind.elementwise:
            yield "This rule works on whole tensors, so it does not accept sparse rows."
        yield from (_defaults(entries[name.name]) for name in kind.names)


def _schedules() -> Iterator[str]:
    schemas = {entry["name"]: entry["schema"] for entry in schedule_catalog()}
    yield "## Schedules"
    yield (
        "A schedule multiplies each group's learning rate by a factor. Each formula below gives that\n"
        "factor, where k is the number of steps taken. Every schedule has these settings:"
    )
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
