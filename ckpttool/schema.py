"""Checking that decoded data has the keys and types that its reader relies on."""

from __future__ import annotations

from typing import Any, get_args

from . import faults

_WORDS = {
    "NoneType": "None",
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bytes": "bytes",
    "Ordered": "a dict",
    "Instance": "an object",
}


def expect(value: Any, schema: Any, what: str = "", file: object = None) -> Any:
    """Return `value`, or raise `malformed` naming the first place in it that does not fit. `what` names the value.

    A schema is a type or a union of types; `[schema]` for a list or tuple of any length; `(schema, ...)` for one of
    that length; `{type: schema}` for a dict with any keys of that type; or `{"key": schema}` for a dict with at least
    those keys. A key written `"key?"` may be absent or None.
    """
    if isinstance(schema, dict):
        expect(value, dict, what, file)
        for key, inner in schema.items():
            if not isinstance(key, str):
                for name, entry in value.items():
                    expect(name, key, f"a key of {what or 'its content'}", file)
                    expect(entry, inner, f"{what}[{name!r:.80}]", file)
            elif not (key.endswith("?") and value.get(key[:-1]) is None):
                name = key.removesuffix("?")
                if name not in value:
                    raise faults.MALFORMED.error(f"{what or 'it'} lacks `{name}`", file=file)
                expect(value[name], inner, f"{what}.{name}" if what else name, file)
    elif isinstance(schema, list | tuple):
        if not isinstance(value, list | tuple):
            expect(value, list, what, file)
        if isinstance(schema, tuple) and len(value) != len(schema):
            message = f"expected {len(schema)} entries in {what or 'it'}, found {len(value):,}"
            raise faults.MALFORMED.error(message, file=file)
        for index, entry in enumerate(value):
            expect(entry, schema[index if isinstance(schema, tuple) else 0], f"{what}[{index}]", file)
    elif not isinstance(value, schema):
        wanted = " or ".join(map(_word, get_args(schema) or [schema]))
        found = f"{value!r:.40}" if isinstance(value, str | float | None) else _word(type(value))
        raise faults.MALFORMED.error(f"expected {wanted} for {what or 'its content'}, found {found}", file=file)
    return value


def _word(kind: type) -> str:
    is_tensor = any(base.__name__ == "Tensor" for base in kind.__mro__)
    return "a tensor" if is_tensor else _WORDS.get(kind.__name__, f"a {kind.__name__}")
