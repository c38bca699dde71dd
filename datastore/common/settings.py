"""The base of every settings model: strict about keys, and clear about what is wrong."""

import difflib
from collections.abc import Iterator
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from datastore.common.errors import InputError


class Settings(BaseModel):
    """Settings that a user gives. An unknown key is an error that suggests the nearest known one."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def parse(cls, values: Any, origin: str) -> Self:
        """Validates `values`, naming each bad key in one InputError."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(f"{origin}: " + "; ".join(map(cls._explain, error.errors()))) from None

    @classmethod
    def dotted_keys(cls) -> Iterator[str]:
        """Every key, as `section.key`."""
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                yield from (f"{name}.{key}" for key in field.annotation.dotted_keys())
            else:
                yield name

    @classmethod
    def _explain(cls, problem: Any) -> str:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            known = list(cls.dotted_keys())
            close = [k for k in known if k.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
            return f"unknown key {key}" + (f" (did you mean {close[0]}?)" if close else "")
        message = problem["msg"].removeprefix("Value error, ")
        if isinstance(problem["input"], dict):
            return f"{key}: {message}" if key else message
        return f"{key}={problem['input']!r}: {message}"


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings as {dotted.key: value}."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
