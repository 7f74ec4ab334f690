"""Names that two sources spell differently: in another letter case, or one with its domain."""

import collections
import re
from collections.abc import Iterable

_ADDRESS = re.compile(r"[\d.]+")  # whose first part is no short name


def _forms(name: str) -> list[str]:
    """The name in one letter case, and each shorter form: esx1.corp.example, esx1.corp, esx1."""
    parts = [name] if _ADDRESS.fullmatch(name) else name.casefold().removesuffix(".").split(".")
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]


def repeated(names: Iterable[str]) -> list[str]:
    """Those that are an earlier name in another letter case, or another name with a domain."""
    forms = {name: _forms(name) for name in names}
    first = {own[0]: name for name, own in reversed(forms.items())}
    return [name for name, own in forms.items() if any(first.get(form, name) != name for form in own)]


def matched(names: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """For each of `names`, the one of `known` that it means. A name that fits none or several is left out.

    esx1 fits esx1.a.example, but esx1.a.example does not fit esx1.b.example. If both of those are among
    `names`, neither is taken to mean esx1.
    """
    known, whole, shortened = set(known), collections.defaultdict(set), collections.defaultdict(set)
    for name in known:
        own, *shorter = _forms(name)
        whole[own].add(name)
        for form in shorter:
            shortened[form].add(name)
    found, longer_names = {}, collections.defaultdict(list)
    for name in set(names):
        own, *shorter = _forms(name)
        fitting = {name} & known or whole[own] or shortened[own].union(*(whole[form] for form in shorter))
        if len(fitting) == 1:
            found[name] = next(iter(fitting))
            if len(own) > len(_forms(found[name])[0]):
                longer_names[found[name]].append(name)
    for rivals in longer_names.values():
        if not all(_forms(name)[0] in _forms(max(rivals, key=len)) for name in rivals):
            found = {name: meant for name, meant in found.items() if name not in rivals}
    return found
