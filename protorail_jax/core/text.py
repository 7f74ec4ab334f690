"""Names, shares and counts as users see them."""

import math
import re
from collections.abc import Iterable


def printable(text: str) -> str:
    """Escapes control characters, which a terminal would act on."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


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


def without_account(text: str) -> str:
    """Up to the last @, since a password may hold any character."""
    return re.sub(r"//.*@", "//...@", text, flags=re.DOTALL)


def without_value(word: str) -> str:
    """An unknown word as it is safe to print: any value may be a password."""
    if flag := re.match(r"--[\w-]+|-[a-zA-Z]", word):
        return flag[0]
    address = re.match(r"\w+://(\.\.\.@)?[\w.-]*", without_account(word))
    return address[0] if address else "(a value)"
