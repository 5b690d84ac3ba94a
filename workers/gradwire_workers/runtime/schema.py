"""The base of every settings and request model: strict about meaning, lenient about spelling."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import core_schema

from gradwire.errors import Invalid

# Other libraries' spellings, which are too far from ours for an edit distance to find.
_KNOWN_AS = {
    "epsilon": "eps",
    **dict.fromkeys(("b1", "b2", "beta1", "beta2", "beta_1", "beta_2"), "betas"),
    **dict.fromkeys(("grad", "grads"), "gradients"),
    **dict.fromkeys(("params", "weights"), "parameters"),
}
_EXPONENT = re.compile(r"\d+(\.\d*)?[eE]\+?\d\d?")
_SCALARS = {NoneType, bool, int, float, str}

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(ge=0, lt=2**53)]


def one_of(names: Collection[str]) -> GetPydanticSchema:
    """Like `Literal`, for a registry's names. They are read when the model is first used."""
    return GetPydanticSchema(lambda *_: core_schema.literal_schema(list(names)))


def unboxed(value: Any) -> Any:
    """`x` for `[x]`, which is how R writes a single value."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def quoted(text: object) -> str:
    """Users' text for a message: escaped, and short however long it came."""
    shown = repr(text)
    return shown if len(shown) <= 120 else f"{shown[:117]}..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or else some of them."""
    names = list(known)
    if _KNOWN_AS.get(word) in names:
        return f"did you mean {_KNOWN_AS[word]!r}?"
    folded = {name.casefold(): name for name in names[:2000]}
    if close := difflib.get_close_matches(word[:200].casefold(), folded, n=1):
        return f"did you mean {quoted(folded[close[0]])}?"
    return f"known: {', '.join(map(quoted, names[:30])) or 'none'}{', ...' if len(names) > 30 else ''}"


@cache
def _kinds(annotation: Any) -> frozenset[Any]:
    """The plain types that an annotation admits."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _kinds(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return frozenset().union(*map(_kinds, get_args(annotation)))
    if origin is Literal:
        return frozenset(map(type, get_args(annotation)))
    return frozenset([origin or annotation])


def _normalized(field: str, value: Any, annotation: Any) -> Any:
    kinds = _kinds(annotation)
    if kinds == {Any}:
        return value
    if kinds & {list, tuple}:
        # R writes a vector of one as its element.
        value = [value] if isinstance(value, str | int | float) and type(value) not in kinds else value
        if isinstance(value, list) and any(isinstance(item, bool) for item in value):
            raise ValueError(f"{field} holds true or false, which is not a number")
        return value
    value = unboxed(value)
    if isinstance(value, bool) and any(isinstance(kind, type) and issubclass(kind, Switch) for kind in kinds):
        return {} if value else None
    if isinstance(value, str) and dict in kinds and field in ("optimizer", "schedule"):
        value = {"name": value}
    if isinstance(value, list) and not value and dict in kinds:
        value = {}  # R's empty list
    elif isinstance(value, dict) and not value and NoneType in kinds and kinds <= _SCALARS:
        value = None  # R's NULL
    if isinstance(value, str) and len(value) > 18 and int in kinds and not kinds & {str, float}:
        raise ValueError(f"{field} must be a whole number of at most 18 digits")
    if isinstance(value, str) and int in kinds and not kinds & {str, float} and _EXPONENT.fullmatch(value):
        value = float(value)  # YAML reads 1e4 as text.
    if isinstance(value, bool) and not kinds & {bool, Any}:
        raise ValueError(f"{field} cannot be {str(value).lower()}")
    return value


class Model(BaseModel):
    """Refuses unknown fields, NaN and `true` for a number; reads `x` and `[x]` alike."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, Mapping):
            return given
        fields = cls.__pydantic_fields__
        for name in given:
            if name not in fields:
                known = [*fields, *(info.context or () if info.field_name is None else ())]
                raise ValueError(f"unknown field {quoted(name)}; {suggestion(str(name), known)}")
        return {
            name: _normalized(name, value, fields[name].annotation)
            for name, value in given.items()
            # Go and Java write an empty map or list as null. A null number is not let pass: it may be a NaN.
            if value is not None or fields[name].default not in ({}, [])
        }

    @classmethod
    def parse(cls, given: Any, where: str = "", also_known: Iterable[str] = ()) -> Self:
        """Validates `given`, or raises `Invalid` with the field's path, which starts at `where`.

        `also_known` are fields that the caller has taken out, which a misspelt one may have meant.
        """
        try:
            return cls.model_validate(given, context=also_known)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            path = ".".join(str(part)[:120] for part in (where, *first["loc"]) if part != "")
            message = first["msg"].removeprefix("Value error, ")
            raise Invalid(f"{path}: {message}" if path else message) from None


class Switch(Model):
    """Settings that `true` turns on with their defaults, and `false` turns off."""


def switch(description: str) -> Any:
    """The field for a `Switch` that is off by default."""

    def also_boolean(schema: dict[str, Any]) -> None:
        schema["anyOf"].append({"type": "boolean"})

    return Field(None, description=description, json_schema_extra=also_boolean)
