"""The fields of a config, with a record of those that were read."""

from typing import Any

from sim.core.errors import InputError, brief
from sim.io.documents import Document

_LARGEST = 2**26


class Fields:
    def __init__(self, values: Document, source: str) -> None:
        self.source = source
        self._values = values
        self._read: set[str] = set()
        self._sections: dict[str, Fields] = {}

    def get(self, *names: str) -> Any:
        """The first of `names` that is set. They are spellings of one field."""
        self._read.update(names)
        return next((self._values[name] for name in names if self._values.get(name) is not None), None)

    def number(self, *names: str, default: int | None = None) -> int:
        """It must be above 0 unless there is a default. A list is by modality, and its first entry is the text's."""
        value = self.get(*names)
        if value is None and default is not None:
            return default
        if value is None:
            raise self.error(f"{names[0]} is missing. Add it, as in the model's own config.json.")
        name = next(name for name in names if self._values.get(name) is not None)
        if isinstance(value, list) and value:
            value = value[0]
        return self.whole(name, value, least=1 if default is None else 0)

    def whole(self, name: str, value: Any, least: int = 0) -> int:
        is_digits = isinstance(value, str) and value.strip().isdecimal() and len(value) < 20
        if is_digits or (isinstance(value, float) and value.is_integer()):
            value = int(value)
        if type(value) is not int or not least <= value <= _LARGEST:
            raise self.error(f"{name} is {brief(value)}. Give a whole number, as in the model's own config.json.")
        return value

    def switch(self, *names: str) -> bool:
        value = self.get(*names)
        if value not in (None, True, False):
            raise self.error(f"{names[0]} is {brief(value)}. Give true or false.")
        return bool(value)

    def listed(self, *names: str) -> list[Any]:
        """Empty unless the field is a list."""
        value = self.get(*names)
        return value if isinstance(value, list) else []

    def by_layer(self, layers: int, *names: str) -> list[Any]:
        """A list with an entry for each layer, or an empty one."""
        entries = self.listed(*names)
        if 0 < len(entries) < layers:
            raise self.error(f"{names[0]} has {len(entries)} entries for {layers} layers. Give one for each layer.")
        return entries[:layers]

    def section(self, name: str) -> "Fields":
        if name not in self._sections:
            value = self.get(name)
            self._sections[name] = Fields(value if isinstance(value, dict) else {}, f"{self.source}: {name}")
        return self._sections[name]

    def with_values(self, values: Document) -> "Fields":
        """A view in which some fields differ. Reading it counts as reading this."""
        view = Fields(self._values | values, self.source)
        view._read = self._read
        view._sections = self._sections
        return view

    def unread(self) -> list[str]:
        """Fields that are switched on, and that nothing asked for."""
        names = [str(name) for name, value in self._values.items() if name not in self._read and value]
        return names + [f"{name}.{inner}" for name, section in self._sections.items() for inner in section.unread()]

    def error(self, message: str) -> InputError:
        return InputError(f"{self.source}: {message}")

    def __bool__(self) -> bool:
        return bool(self._values)
