"""Column lookup by name, position, range or glob pattern."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
lazy import difflib

from emcli.errors import EmcliError
from emcli.io.cells import fold_text
from emcli.text import format_list


class ColumnNames:
    def __init__(self, names: Sequence[str], source: str) -> None:
        self.names, self.source = list(names), source
        self._exact = set(names)
        self._by_normalized_name: dict[str, list[str]] = {}
        for name in names:
            self._by_normalized_name.setdefault(fold_text(name), []).append(name)

    def find(self, query: str, by_position: bool = True) -> str:
        """Resolve `query` by exact name, then ignoring case and outer spaces, then by position."""
        name = self._find_name(query, by_position)
        if name is None:
            raise self._make_not_found_error(query)
        return name

    def find_all(self, lists: Sequence[str]) -> tuple[str, ...]:
        """Resolve comma-separated `lists`. A name that contains a comma must be its own list."""
        items = [
            item
            for text in lists
            for item in ([text] if fold_text(text) in self._by_normalized_name else text.split(","))
        ]
        single_names = [name for item in items if (name := self._find_name(item))]
        for name in single_names if len(set(single_names)) < len(single_names) else ():
            if single_names.count(name) > 1:
                raise EmcliError(f"The column '{name}' is selected twice. Name it once.")
        return tuple(dict.fromkeys(name for item in items for name in self._expand_item(item)))

    def __contains__(self, query: str) -> bool:
        return fold_text(query) in self._by_normalized_name

    def _find_name(self, query: str, by_position: bool = True) -> str | None:
        query = query.strip()
        matches = (
            [query] if query in self._exact else self._by_normalized_name.get(fold_text(query), [])
        )
        if len(matches) > 1:
            choices = " or ".join(matches)
            raise EmcliError(f"{self.source}: '{query}' could be {choices}. Give the exact case.")
        if matches:
            return matches[0]
        is_position = by_position and query.isdecimal() and 0 < int(query[:9]) <= len(self.names)
        return self.names[int(query) - 1] if is_position else None

    def _expand_item(self, item: str) -> list[str]:
        """Expand a name, a range such as A1:A5 or 2-6, or a glob pattern such as N*."""
        if name := self._find_name(item):
            return [name]
        for dash in re.finditer("[:-]", item):
            first, last = self._find_name(item[: dash.start()]), self._find_name(item[dash.end() :])
            if first and last:
                i, j = self.names.index(first), self.names.index(last)
                return self.names[i : j + 1] if i <= j else self.names[j : i + 1][::-1]
        pattern = item.strip().replace("[", "[[]")  # brackets are common in names
        matching = [name for name in self.names if fnmatchcase(name, pattern)] or [
            name for name in self.names if fnmatchcase(fold_text(name), fold_text(pattern))
        ]
        if not matching:
            raise self._make_not_found_error(item)
        return matching

    def _make_not_found_error(self, query: str) -> EmcliError:
        suggestions = difflib.get_close_matches(fold_text(query), self._by_normalized_name, 1)
        hint = (
            f" Did you mean '{self._by_normalized_name[suggestions[0]][0]}'?" if suggestions else ""
        )
        all_text = query + "".join(self.names)
        if "\\x" in all_text or not all_text.isascii():
            hint += " If the names look garbled, set --encoding."
        names = format_list(self.names)
        return EmcliError(f"{self.source} has no column '{query}'.{hint} Its columns are: {names}.")
