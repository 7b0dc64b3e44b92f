"""Sorts more file names than should be held in memory."""

import sqlite3
import weakref
from collections.abc import Iterable, Iterator


class SortedOnDisk:
    """(name, data) pairs, in the order that `sorted` gives the names."""

    def __init__(self, pairs: Iterable[tuple[str, bytes]]) -> None:
        # With no path, SQLite moves what passes 2 MB to a temporary file.
        self.database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self.database.close)
        self.database.execute("CREATE TABLE pairs (name BLOB, data BLOB)")
        rows = ((name.encode(errors="surrogatepass"), data) for name, data in pairs)
        self.database.executemany("INSERT INTO pairs VALUES (?, ?)", rows)

    def __iter__(self) -> Iterator[tuple[str, bytes]]:
        for name, data in self.database.execute("SELECT * FROM pairs ORDER BY name, rowid"):
            yield name.decode(errors="surrogatepass"), data


def in_order(names: Iterable[str]) -> Iterator[str]:
    return (name for name, _ in SortedOnDisk((name, b"") for name in names))
