"""What the policies of one run would each work out from the same windows of history."""

import hashlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from protorail_jax.core.fleet import Fleet

MOST_BYTES = 2**29

Tables = tuple[np.ndarray, ...]  # [T, ...] each


def _window_keys(fleet: Fleet, hours: np.ndarray, width: int) -> list[bytes]:
    """A digest of all that a decision at each of the hours can read."""

    def digest(*arrays: Any) -> bytes:
        return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).digest()

    calendar_hours, (fleet, hours) = hours, fleet.without_gaps(hours)
    first, series = max(hours[0] - width, 0), [field for field in fleet if np.ndim(field) >= 2]
    by_hour = [digest(*(each[:, hour] for each in series)) for hour in range(first, hours[-1] + 1)]
    labels = digest(*(field for field in fleet if field is not None and np.ndim(field) < 2))
    return [
        labels + digest(when, seen, b"".join(by_hour[max(hour - width, 0) - first : hour + 1 - first]))
        for when, hour, seen in zip(calendar_hours, hours, fleet.hours_seen(hours), strict=True)
    ]


class Memo:
    """Keeps a function's rows by the content of their windows, so a longer or copied fleet finds them."""

    def __init__(self) -> None:
        self._rows: dict[tuple[Any, bytes], Tables] = {}
        self._bytes, self._lock = 0, threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()  # a copy for another process starts empty

    def rows(
        self, function: Callable[[Fleet, np.ndarray], Tables], fleet: Fleet, hours: np.ndarray, width: int
    ) -> list[Tables]:
        """Each hour's rows of `function(fleet, hours)`. They read that hour and `width` before it."""
        keys = [(function, key) for key in _window_keys(fleet, hours, width)]
        with self._lock:  # a second caller waits, since it mostly wants the same hours
            missing, made = [at for at, key in enumerate(keys) if key not in self._rows], {}
            if missing:
                twice = len(missing) == 1 < len(hours)  # one hour alone would be compiled apart
                tables = function(fleet, hours[missing * 2 if twice else missing])
                made = {keys[at]: tuple(table[row] for table in tables) for row, at in enumerate(missing)}
                if self.has_room(size := sum(table.nbytes for table in tables)):
                    self._rows, self._bytes = self._rows | made, self._bytes + size
            return [made.get(key) or self._rows[key] for key in keys]

    def has_room(self, size: int) -> bool:
        """For so many bytes more."""
        return self._bytes + size <= MOST_BYTES
