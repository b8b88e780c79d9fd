"""Reading sizes from a `config.json` without Transformers."""

import json
from pathlib import Path

_MAX_SIZE = 2**24


class ConfigSection:
    """A JSON object whose errors name the file and the field."""

    def __init__(self, values: object, file: Path, name: str = "") -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{file}: {name or 'the top level'} must be a JSON object; restore the model's config")
        self._values, self._file, self._prefix = values, file, f"{name}." if name else ""

    def get(self, field: str) -> object:
        return self._values.get(field)

    def section(self, field: str) -> "ConfigSection":
        return ConfigSection(self.get(field), self._file, field)

    def size(self, field: str, default: int | None = None) -> int:
        value = default if self.get(field) is None else self.get(field)
        if type(value) is not int or not 0 < value <= _MAX_SIZE:
            raise self.wrong(field, f"a whole number from 1 to {_MAX_SIZE:,}")
        return value

    def wrong(self, field: str, expected: str) -> ValueError:
        found = f"is {json.dumps(self._values[field])[:60]}" if field in self._values else "is missing"
        return ValueError(f"{self._file}: {self._prefix}{field} {found}, but must be {expected}")
