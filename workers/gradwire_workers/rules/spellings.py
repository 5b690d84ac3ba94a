"""Keras's and optax's own names for settings, which their presets accept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gradwire.errors import Invalid
from gradwire_workers.runtime.schema import unboxed


@dataclass(frozen=True)
class Ours:
    """Our setting for one of theirs. With `place`, theirs is that item of our list."""

    name: str
    place: int | None = None
    convert: Callable[[Any], Any] = lambda value: value


@dataclass(frozen=True)
class Only:
    """An option that no rule has. It is accepted at the values that mean "off"."""

    values: tuple[Any, ...] = (None,)
    advice: str = "leave it out"


def _or_zero(name: str) -> Ours:
    return Ours(name, convert=lambda value: 0.0 if value is None else value)


def _rms(otherwise: str) -> list[Ours]:
    return [
        Ours("adjust_lr_fn", convert=lambda rms: otherwise if rms is None else "match_rms_adamw"),
        Ours("rms", convert=lambda rms: 0.2 if rms is None else rms),
    ]


_GROUPS = "give those tensors their own settings in `groups`"
_LOCAL = "gradwire.keras.Callback leaves that to Keras"

# A key with a dot is for one rule.
_LIBRARIES: dict[str, dict[str, Ours | Only | list[Ours]]] = {
    "keras": {
        "weight_decay": _or_zero("weight_decay"),
        "beta_1": Ours("betas", 0),
        "beta_2": Ours("betas", 1),
        "epsilon": Ours("eps"),
        **dict.fromkeys(("clipnorm", "global_clipnorm", "clipvalue"), Only(advice="use the setting `clip`")),
        "use_ema": Only((False,), _LOCAL),
        "ema_momentum": [],
        "ema_overwrite_frequency": [],
        "loss_scale_factor": Only(advice=_LOCAL),
        "gradient_accumulation_steps": Only(advice="add the gradients up before the step"),
        "rmsprop.rho": Ours("alpha"),
        "ftrl.learning_rate_power": Ours("lr_power"),
        **{f"ftrl.{name}_regularization_strength": Ours(name) for name in ("l1", "l2", "l2_shrinkage")},
        "adafactor.beta_2_decay": Ours("beta2_decay"),
        "adafactor.epsilon_1": Ours("eps", 0),
        "adafactor.epsilon_2": Ours("eps", 1),
        "adafactor.clip_threshold": Ours("d"),
        **{f"muon.muon_{letter}": Ours("ns_coefficients", place) for place, letter in enumerate("abc")},
        "muon.rms_rate": _rms("none"),
        "muon.exclude_layers": Only((None, []), _GROUPS),
        "muon.exclude_embeddings": Only((True, False)),
        "muon.adam_beta_1": Only((0.9,), _GROUPS),
        "muon.adam_beta_2": Only((0.999,), _GROUPS),
        "muon.adam_lr_ratio": Only((1,), _GROUPS),
        "muon.adam_weight_decay": Only((0.004,), _GROUPS),
    },
    "optax": {
        "weight_decay": _or_zero("weight_decay"),
        "b1": Ours("betas", 0),
        "b2": Ours("betas", 1),
        **dict.fromkeys(("mu_dtype", "accumulator_dtype", "state_dtype"), Only()),
        **dict.fromkeys(("mask", "weight_decay_mask", "trust_ratio_mask"), Only((None, True), _GROUPS)),
        **dict.fromkeys(("amsgrad.bias_correction_mu", "amsgrad.bias_correction_nu"), Only((True,))),
        **dict.fromkeys(("sgd.momentum", "rmsprop.momentum"), _or_zero("momentum")),
        "rmsprop.decay": Ours("alpha"),
        "rmsprop.initial_scale": Ours("initial_accumulator_value"),
        "rmsprop.eps_in_sqrt": Ours("eps_mode", convert=lambda inside: "inside" if inside else "outside"),
        "adafactor.decay_rate": Ours("beta2_decay", convert=lambda rate: -float(rate)),
        "adafactor.decay_offset": Only((0,)),
        "adafactor.multiply_by_parameter_scale": Ours("scale_parameter"),
        "adafactor.clipping_threshold": Ours("d"),
        "adafactor.momentum": _or_zero("step_momentum"),
        "adafactor.dtype_momentum": Only(("float32",)),
        "adafactor.weight_decay_rate": _or_zero("weight_decay"),
        "adafactor.eps": Ours("eps", 0),
        "ademamix.b3": Ours("betas", 2),
        "adopt.use_clipping": Ours("clip_power", convert=lambda clipped: 0.25 if clipped else None),
        "adopt.clip_value_fn": Only(advice="set `clip_power`"),
        "prodigy.estim_lr0": Ours("d0"),
        "prodigy.estim_lr_coef": Ours("d_coef"),
        "schedule_free_sgd.b1": Ours("momentum"),
        **{f"schedule_free_{base}.warmup_steps": _or_zero("warmup_steps") for base in ("adamw", "sgd")},
        "muon.ns_coeffs": Ours("ns_coefficients"),
        "muon.beta": Ours("momentum"),
        "muon.consistent_rms": _rms("transposed"),
        "muon.adaptive": Only((False,)),
        "muon.preconditioning": Only(("frobenius",)),
        "muon.muon_weight_dimension_numbers": Only(),
        "muon.adam_b1": Only((0.9,), _GROUPS),
        "muon.adam_b2": Only((0.999,), _GROUPS),
        **dict.fromkeys(("muon.adam_eps_root", "muon.adam_weight_decay"), Only((0,), _GROUPS)),
        "muon.adam_learning_rate": Only(advice=_GROUPS),
    },
}


def _entry(library: str, rule: str, key: str) -> Ours | Only | list[Ours] | None:
    table = _LIBRARIES.get(library, {})
    return table.get(f"{rule}.{key}", table.get(key))


def respelled(given: Mapping[str, Any], present: Mapping[str, Any], where: str) -> dict[str, Any]:
    """`given` in our names. `present` has all the settings of the rule that it is to change."""
    result: dict[str, Any] = {}
    spelt: dict[tuple[str, int | None], str] = {}
    for key, value in given.items():
        for ours in _meanings(key, value, present, where):
            rivals = [
                spelt[name, place]
                for name, place in spelt
                if name == ours.name and _overlap(place, ours.place)
            ]
            if rivals:
                raise Invalid(f"{where}: {rivals[0]} and {key} are two names for one setting; give only one")
            spelt[ours.name, ours.place] = key
            try:
                converted = ours.convert(value)
            except TypeError, ValueError:
                raise Invalid(f"{where}.{key}: must be a number") from None
            if ours.place is None:
                result[ours.name] = converted
            else:
                result.setdefault(ours.name, list(present[ours.name]))[ours.place] = unboxed(converted)
    return result


def _overlap(place: int | None, other: int | None) -> bool:
    return place is None or other is None or place == other


def _meanings(key: str, value: Any, present: Mapping[str, Any], where: str) -> list[Ours]:
    entry = _entry(present["preset"], present["name"], key)
    if entry is None and key not in present:
        _refuse_foreign(key, present, where)
    if isinstance(entry, Only):
        if value not in entry.values:
            raise Invalid(f"{where}.{key}: only {entry.values[0]!r} is supported; {entry.advice}")
        return []
    if isinstance(entry, list):
        return entry
    # Our own list may go under the name that theirs has for one of its items.
    is_whole = entry and entry.name == key and isinstance(unboxed(value), list | tuple)
    return [Ours(key) if entry is None or is_whole or entry.name not in present else entry]


def _refuse_foreign(key: str, present: Mapping[str, Any], where: str) -> None:
    for library in _LIBRARIES:
        entry = _entry(library, present["name"], key)
        if isinstance(entry, Ours) and entry.name in present:
            raise Invalid(
                f"{where}: unknown field {key!r}; did you mean {entry.name!r}? That name is {library}'s, and "
                f'works with "preset": "{library}", which also gives that library\'s numbers'
            )
