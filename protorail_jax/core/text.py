"""Names, shares and counts as users see them."""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

_DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


def _is_text(letter: str) -> bool:
    """Spaces of any width are, and so are the joiners that Persian and Indic words need."""
    return letter.isprintable() or unicodedata.category(letter) == "Zs" or letter in "\u200c\u200d"


def printable(text: str) -> str:
    """Escapes control characters, which a terminal would act on."""
    return "".join(letter if _is_text(letter) else ascii(letter)[1:-1] for letter in text)


def percent(share: float, digits: int = 3) -> str:
    """In significant digits, so that a small hot rate never reads as zero."""
    if share <= 0:
        return "0%"
    text = f"{100 * share:.{max(digits - 1 - math.floor(math.log10(100 * share)), 0)}f}"
    return f"{text.rstrip('0').rstrip('.') if '.' in text else text}%"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Iterable[object], most: int = 4) -> str:
    """The first few in quotes, and the number of the others."""
    texts = [repr(str(name)) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def _runs(numbers: Sequence[int]) -> list[tuple[int, int]]:
    """The first and the last of each run of consecutive numbers."""
    runs = [list(run) for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return [(run[0][1], run[-1][1]) for run in runs]


def hours_of_week(hours: Sequence[int]) -> str:
    """Such as "Mon–Fri 00–06; Sat 00–24", from rising hours of the week, where 0 is Monday 00:00."""
    days_by_times: dict[str, list[int]] = {}
    for day, own in itertools.groupby(hours, lambda hour: hour // 24):
        spans = _runs([hour % 24 for hour in own])
        days_by_times.setdefault(", ".join(f"{a:02d}–{b + 1:02d}" for a, b in spans), []).append(day)
    parts = [
        f"{', '.join('–'.join(dict.fromkeys((_DAYS[a], _DAYS[b]))) for a, b in _runs(days))} {times}"
        for times, days in days_by_times.items()
    ]
    return "; ".join(parts)


def without_account(text: str) -> str:
    """Up to the last @, since a password may hold any character."""
    return re.sub(r"//.*@", "//...@", text, flags=re.DOTALL)


def without_value(word: str) -> str:
    """An unknown word as it is safe to print: any value may be a password."""
    if flag := re.match(r"--[\w-]+|-[a-zA-Z]", word):
        return flag[0]
    address = re.match(r"\w+://(\.\.\.@)?[\w.-]*", without_account(word))
    return address[0] if address else "(a value)"
