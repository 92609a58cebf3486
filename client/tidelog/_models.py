"""Decodes JSON, or an entry's fields, as a dataclass or any other model.

A field holds either text or JSON, and `17` can be both. The model's JSON Schema decides, because
msgspec and Pydantic both produce one, with their aliases applied.
"""

from base64 import b64encode
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, Final

import msgspec

# By the first byte of a JSON value. Any other value is a number.
_JSON_TYPES: Final = {
    b"{": {"object"},
    b"[": {"array"},
    b"t": {"boolean"},
    b"f": {"boolean"},
    b"n": {"null"},
}
_NUMBER_TYPES: Final = {"integer", "number"}


def decode_json(data: bytes, model: Any) -> Any:
    validate = getattr(model, "model_validate_json", None)
    return validate(data) if validate else msgspec.json.decode(data, type=model)


def decode_fields(fields: Iterable[tuple[bytes, bytes]], model: Any) -> Any:
    """Decode `fields` as the attributes of `model`. The last value of a repeated name is used."""
    schemas_by_name, other_schemas = _get_field_schemas(model)
    document: dict[str, Any] = {}
    for encoded_name, value in fields:
        name = encoded_name.decode(errors="replace")
        if name in schemas_by_name:
            document[name] = _convert_value(value, schemas_by_name[name], "strict")
        else:
            # A binary field that the model ignores is not an error.
            document[name] = _convert_value(value, other_schemas, "replace")
    return decode_json(msgspec.json.encode(document), model)


def _convert_value(value: bytes, schemas: list[dict[str, Any]], errors: str) -> Any:
    """Return `value` as raw JSON if it is JSON of a type that `schemas` allow, or else as text."""
    allowed_types = {name for schema in schemas for name in _get_type_names(schema)}
    first_byte = value[:1]
    is_allowed = not allowed_types or allowed_types & _JSON_TYPES.get(first_byte, _NUMBER_TYPES)
    if is_allowed and first_byte != b'"':
        try:
            return msgspec.json.decode(value, type=msgspec.Raw)
        except msgspec.DecodeError:
            pass
    if any(schema.get("contentEncoding") == "base64" for schema in schemas):
        return b64encode(value).decode()
    return value.decode(errors=errors)


def _get_type_names(schema: dict[str, Any]) -> set[str]:
    if "type" in schema:
        return {schema["type"]}
    return {
        name
        for value in schema.get("enum", [])
        for name in (
            {"string"}
            if isinstance(value, str)
            else _JSON_TYPES.get(msgspec.json.encode(value)[:1], _NUMBER_TYPES)
        )
    }


@lru_cache(maxsize=256)
def _get_field_schemas(model: Any) -> tuple[dict[str, list[Any]], list[Any]]:
    """Return the alternative schemas of each field of `model`, and those of any other field."""
    build_schema = getattr(model, "model_json_schema", None)
    root = build_schema() if build_schema else msgspec.json.schema(model)
    definitions = root.get("$defs", {})
    schemas_by_name: dict[str, list[Any]] = {}
    other_schemas: list[Any] = []
    for alternative in _expand_schema(root, definitions):
        for name, schema in alternative.get("properties", {}).items():
            schemas_by_name.setdefault(name, []).extend(_expand_schema(schema, definitions))
        if isinstance(schema := alternative.get("additionalProperties"), dict):
            other_schemas += _expand_schema(schema, definitions)
    return schemas_by_name, other_schemas


def _expand_schema(schema: dict[str, Any], definitions: dict[str, Any]) -> Iterator[Any]:
    """Yield the alternatives of `schema`, with references resolved."""
    if "$ref" in schema:
        yield from _expand_schema(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    elif alternatives := schema.get("anyOf") or schema.get("oneOf"):
        for alternative in alternatives:
            yield from _expand_schema(alternative, definitions)
    else:
        yield schema
