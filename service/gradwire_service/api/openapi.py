"""The OpenAPI document. `python -m gradwire_service.api.openapi` prints it."""

import inspect
import json
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from gradwire import codec
from gradwire_service.api import OPERATIONS, examples
from gradwire_service.api.schemas import LabelWithExtra, Problem
from gradwire_service.http.responses import JSON, PROBLEM
from gradwire_service.http.routing import Operation
from gradwire_workers.contract import Verb
from gradwire_workers.runtime import names

_SCHEMAS = "#/components/schemas/"
# Two models are called Read, so pydantic names them by their modules. Generated clients use these names.
_PUBLISHED_NAMES = {
    "gradwire_service__api__schemas__": "gradwire_service__replies__",
    "gradwire_workers__commands__requests__": "gradwire_workers__session__requests__",
}
_TENSOR = {
    "description": "A number, nested lists of numbers, or flat row-major data with a shape.",
    "anyOf": [
        {"type": "number"},
        {"type": "array", "items": {}},
        {
            "type": "object",
            "title": "FlatTensor",
            "required": ["shape", "data"],
            "properties": {
                "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}},
                "data": {"type": "array", "items": {"type": "number"}},
                "dtype": {"type": "string"},
            },
        },
    ],
}
_BINARY = {
    "schema": {
        "type": "string",
        "format": "binary",
        "description": "A safetensors file. `__metadata__.gradwire` holds the other fields as a JSON "
        "string, and a tensor named `@FIELD/NAME` belongs to that field. Any other tensor is a gradient in a "
        "step request, and a parameter everywhere else.",
    }
}
_WRITE_HEADERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Idempotency-Key": ("A repeat under the same key is not applied again.", {"maxLength": 255}),
    "Idempotency-Sequence": ("Rises with each new write under one key.", {"pattern": "^[0-9]{1,15}$"}),
}


def document() -> dict[str, Any]:
    text = json.dumps(_generated())
    for generated, published in _PUBLISHED_NAMES.items():
        text = text.replace(generated, published)
    return dict(json.loads(text))


def _generated() -> dict[str, Any]:
    models: list[type[BaseModel]] = [Problem]
    operations = [operation for operation in OPERATIONS if operation.documented]
    for operation in operations:
        models += [reply for reply in operation.replies.values() if isinstance(reply, type)]
        models += [operation.body.fields] if operation.body else []
    pairs: Any = [(model, "validation") for model in dict.fromkeys(models)]
    references, definitions = models_json_schema(pairs, ref_template=_SCHEMAS + "{model}")
    named = {model: reference["$ref"] for (model, _), reference in references.items()}
    schemas = {**definitions["$defs"], "Tensor": _TENSOR}
    for schema in schemas.values():
        if "parameters" in schema.get("properties", {}):
            schema["properties"]["parameters"] = _tensors()
    paths: dict[str, dict[str, Any]] = {}
    for operation in operations:
        paths.setdefault(operation.path, {})[operation.method.lower()] = _describe(operation, named, schemas)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "gradwire",
            "version": version("gradwire"),
            "summary": "Optimization as a service",
            "description": examples.DESCRIPTION,
        },
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    }


def _tensors() -> dict[str, Any]:
    return {"type": "object", "additionalProperties": {"$ref": _SCHEMAS + "Tensor"}}


def _describe(operation: Operation, named: dict[Any, str], schemas: dict[str, Any]) -> dict[str, Any]:
    summary, _, description = inspect.cleandoc(operation.endpoint.__doc__ or "").partition("\n\n")
    problem = {"description": "A problem", "content": {PROBLEM: {"schema": {"$ref": named[Problem]}}}}
    responses = {str(status): _response(reply, named) for status, reply in operation.replies.items()}
    described = {
        "operationId": operation.endpoint.__name__,
        "summary": summary,
        "description": description,
        "parameters": _parameters(operation),
        "responses": {**responses, "4XX": problem, "5XX": problem},
    }
    if operation.body:
        described["requestBody"] = {"required": True, "content": _request(operation.body, named, schemas)}
    examples.add_to(described)
    return described


def _parameters(operation: Operation) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    if "{name}" in operation.path:
        schema = {"type": "string", "minLength": 1, "maxLength": names.LONGEST}
        found.append({"name": "name", "in": "path", "required": True, "schema": schema})
    if "{label}" in operation.path:
        found.append({"name": "label", "in": "path", "required": True, "schema": {"type": "string"}})
    for name, schema in operation.query.model_json_schema()["properties"].items():
        # A query has no null: an optional parameter is left out.
        own = {key: value for key, value in schema.items() if key != "anyOf" and value is not None}
        kinds = [kind for kind in schema.get("anyOf", [{}]) if kind != {"type": "null"}]
        found.append({"name": name, "in": "query", "schema": {**kinds[-1], **own}})
    if operation.method != "GET":
        for name, (text, schema) in _WRITE_HEADERS.items():
            found.append(
                {"name": name, "in": "header", "description": text, "schema": {"type": "string", **schema}}
            )
    if operation.body and "gradients" in operation.body.tensors:
        text = "`return=minimal` leaves the tensors out of the reply."
        found.append({"name": "Prefer", "in": "header", "description": text, "schema": {"type": "string"}})
    return found


def _request(verb: Verb, named: dict[Any, str], schemas: dict[str, Any]) -> dict[str, Any]:
    if verb.binary_only:
        return {codec.MEDIA_TYPE: _BINARY}
    reference = named[verb.fields]
    if verb.tensors:
        fields = schemas[reference.removeprefix(_SCHEMAS)]
        title = f"{fields['title']}Request"
        reference = f"{reference}Request"
        properties = {field: _tensors() for field in verb.tensors} | fields["properties"]
        schemas[reference.removeprefix(_SCHEMAS)] = {**fields, "title": title, "properties": properties}
    return {JSON: {"schema": {"$ref": reference}}, codec.MEDIA_TYPE: _BINARY}


def _response(reply: type[BaseModel] | str | None, named: dict[Any, str]) -> dict[str, Any]:
    if reply is None:
        return {"description": "No content"}
    if isinstance(reply, str):
        return {"description": "Success", "content": {reply: _BINARY if reply == codec.MEDIA_TYPE else {}}}
    binary = (
        {codec.MEDIA_TYPE: _BINARY} if "parameters" in reply.model_fields or reply is LabelWithExtra else {}
    )
    return {"description": "Success", "content": {JSON: {"schema": {"$ref": named[reply]}}, **binary}}


if __name__ == "__main__":
    print(json.dumps(document(), indent=1))
