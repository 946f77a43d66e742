"""What was learnt from image files, kept on disk so that the next start need not decode them."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from io import BytesIO
from pathlib import Path
from typing import TypeVar

import numpy as np

CACHE_FILE = "mmconsistent/thumbnails-1.sqlite"  # the number changes with the way that any entry is computed
MAX_ENTRIES = 500_000  # the oldest go first; a thumbnail takes 1.4 kB
_CHUNK = 500

Item = TypeVar("Item")


def cached(
    compute: Callable[[Item], bytes | None], items: Sequence[Item], key: Callable[[Item], object]
) -> Iterator[bytes | None]:
    """``compute`` of each item, from the cache or else on threads. None is not stored.

    A cache that is read-only, full, locked or damaged only costs time.
    """
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        for start in range(0, len(items), _CHUNK):
            chunk = items[start : start + _CHUNK]
            keys = [hashlib.blake2b(ascii(key(item)).encode(), digest_size=16).digest() for item in chunk]
            known = _fetch(keys)
            missing = {name: item for name, item in zip(keys, chunk, strict=True) if name not in known}
            computed = dict(zip(missing, pool.map(compute, missing.values()), strict=True))
            if entries := [entry for entry in computed.items() if entry[1] is not None]:
                _store(entries)
            yield from (known[name] if name in known else computed[name] for name in keys)


def cached_arrays(key: object, compute: Callable[[], Sequence[np.ndarray]]) -> list[np.ndarray]:
    def packed(_: object) -> bytes:
        np.savez_compressed(file := BytesIO(), *compute())
        return file.getvalue()

    (value,) = cached(packed, [key], lambda item: item)
    return list(np.load(BytesIO(value or b"")).values())


def file_version(path: str) -> tuple[object, ...]:
    """Changes whenever the file does."""
    try:
        status = os.stat(path)  # noqa: PTH116 (several times faster)
    except (OSError, ValueError):
        return (path,)
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _fetch(keys: list[bytes]) -> dict[bytes, bytes]:
    with suppress(OSError, RuntimeError, sqlite3.Error), closing(_connect()) as cache:
        return dict(cache.execute(f"SELECT key, value FROM entries WHERE key IN ({','.join('?' * len(keys))})", keys))
    return {}


def _store(entries: Sequence[tuple[bytes, bytes | None]]) -> None:
    with suppress(OSError, RuntimeError, sqlite3.Error), closing(_connect()) as cache, cache:
        cache.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?)", entries)
        cache.execute("DELETE FROM entries WHERE rowid <= (SELECT max(rowid) FROM entries) - ?", [MAX_ENTRIES])


def _connect() -> sqlite3.Connection:
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", CACHE_FILE)
    path.parent.mkdir(parents=True, exist_ok=True)
    cache = sqlite3.connect(path, timeout=1)
    cache.execute("PRAGMA synchronous = OFF")
    cache.execute("CREATE TABLE IF NOT EXISTS entries (key BLOB UNIQUE, value BLOB)")
    return cache
