"""Types the arguments of call formats that write every value as bare text."""

import msgspec

from rolltap.chat import Json
from rolltap.templates.literals import literal, scalar

_TYPE_NAMES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


def typed_arguments(texts: list[tuple[str, str]], schema: Json) -> Json:
    """Convert each (name, text) by the tool's schema. What fits no declared type stays text."""
    properties = schema.get("properties")
    required = schema.get("required")
    arguments: Json = {}
    for name, text in texts:
        types = _types(properties.get(name) if isinstance(properties, dict) else None, schema, set())
        if text.strip() or not types or "string" in types:
            arguments[name] = _convert(text, types)
        elif "null" in types:
            arguments[name] = None
        elif isinstance(required, list) and name in required:
            arguments[name] = text
    return arguments


def _convert(text: str, types: set[str]) -> object:
    word = text.strip()
    try:
        value = literal(word) if types & {"array", "object"} and word.startswith(("[", "{")) else scalar(word)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return int(word) if "string" not in types and "integer" in types and _is_integer(word) else text
    if isinstance(value, float) and value.is_integer() and types & {"integer", "number"} == {"integer"}:
        value = int(value)
    fits = _TYPE_NAMES.get(type(value), set())
    return value if fits and (not types or fits & types) else text


def _is_integer(word: str) -> bool:
    return len(word) < 100 and word.removeprefix("-").isdecimal()


def _types(schema: object, root: Json, seen: set[str]) -> set[str]:
    """The JSON types that a schema allows, through unions, enums and local references."""
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type")
    types = {
        name for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)
    }
    for key in ("anyOf", "oneOf", "allOf"):
        for option in options if isinstance(options := schema.get(key), list) else []:
            types |= _types(option, root, seen)
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    for value in values if isinstance(values, list) else []:
        types |= _TYPE_NAMES.get(type(value), {"string"})
    if isinstance(reference := schema.get("$ref"), str) and reference not in seen:
        seen.add(reference)
        target: object = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        types |= _types(target, root, seen)
    return types
