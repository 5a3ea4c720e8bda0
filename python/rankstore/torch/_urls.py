from collections import Counter
from dataclasses import dataclass
from urllib.parse import quote, unquote

PREFIX = "rankstore+"


@dataclass
class Url:
    """A store's URL, with its password, and with its options open to change."""

    scheme: str
    location: str
    options: dict[str, str]
    # The names that were given more than once. The last value counts, as in PyTorch.
    repeated: list[str]

    @classmethod
    def parse(cls, text: str) -> "Url":
        scheme, _, rest = text.strip().partition(":")
        location, _, query = rest.partition("?")
        pairs = [pair.partition("=") for pair in query.split("&") if pair]
        options = {name.lower(): equals + value for name, equals, value in pairs}
        counts = Counter(name.lower() for name, _, _ in pairs)
        repeated = [name for name, count in counts.items() if count > 1]
        # PyTorch drops the slashes of a URL that has no host.
        return cls(scheme.lower().removeprefix(PREFIX), location or "//", options, repeated)

    def get(self, name: str) -> str | None:
        return unquote(self.options[name][1:]) if name in self.options else None

    def pop(self, name: str) -> str | None:
        value = self.get(name)
        self.options.pop(name, None)
        return value

    def set(self, name: str, value: object) -> None:
        self.options[name] = "=" + quote(str(value))

    def __str__(self) -> str:
        query = "&".join(name + value for name, value in self.options.items())
        return f"{self.scheme}:{self.location}" + (f"?{query}" if query else "")
