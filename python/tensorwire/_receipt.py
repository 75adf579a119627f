"""The result of most verbs. The library makes it and fills its fields, with no constructor."""

from dataclasses import dataclass

from tensorwire._errors import Error


@dataclass(frozen=True, slots=True)
class Receipt:
    """The result of a batch."""

    bytes: int
    """Bytes moved."""
    transports: list[str]
    """The transports that moved them."""
    versions: dict[str, int]
    """The version of each key that succeeded, but for those that a put kept as they were."""
    failures: dict[str, Error]
    """The error of each key that failed; empty unless the call had `partial=True`."""

    @property
    def version(self) -> int | None:
        """The version that all keys share, or None if they differ."""
        versions = set(self.versions.values())
        return versions.pop() if len(versions) == 1 else None
