"""The version of the stored format, and migration from older versions."""

from collections.abc import Callable, Mapping
from typing import Any

FORMAT_VERSION = 4
VERSION_KEY = "_format_version"

Stored = dict[str, Any]
Migrations = Mapping[int, Callable[[Stored], Stored]]


def add_format_version(state: Stored) -> Stored:
    return state | {VERSION_KEY: FORMAT_VERSION}


def migrate_state(stored: Stored, migrations: Migrations) -> Stored:
    """Return a stored state in the current format, without its version key.

    ``migrations[n]`` converts a state from format n to format n + 1. If it is absent, the two
    formats are identical.
    """
    state = dict(stored)
    version = state.pop(VERSION_KEY, 1)  # Format 1 stored no version for column transformers.
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This object was stored in format {version} by a newer skmpg, but the installed "
            f"version reads formats up to {FORMAT_VERSION}. Please upgrade skmpg to load it."
        )
    for source_version in range(version, FORMAT_VERSION):
        state = migrations.get(source_version, dict)(state)
    return state
