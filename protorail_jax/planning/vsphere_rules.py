"""What vSphere ties to a VM, as RVTools lists it: DRS rules, Fault Tolerance and agents."""

import collections
import itertools
import re

import pandas as pd

from protorail_jax.planning.text_table import TextTable, parts
from protorail_jax.telemetry.sheets import key

# Those of vSphere Cluster Services, Nutanix, Zerto and NSX, by the names that each product gives them.
AGENT_NAMES = r"vCLS(-[0-9a-f-]{8,}| \(\d+\))?|NTNX-.+-CVM|Z-VRAH?-.+|Guest Introspection \(.+\)"
_KINDS = {"affinity": "affinity", "antiaffinity": "anti_affinity"}
_HALF = r"(?i)[\s_-]*\(?(primary|secondary)\)?$"
_MOST_PARTS = 12  # of a cell of names, in which commas may belong to a name


def _splits(text: str, count: int) -> list[tuple[str, ...]]:
    """Every way to read the text as so many names."""
    pieces = re.split("[;,]", text)
    if count == 1 or len(pieces) > max(count, _MOST_PARTS):
        return [(text,)] * (count == 1)
    return [
        tuple(",".join(pieces[start:stop]).strip() for start, stop in itertools.pairwise((0, *cuts, None)))
        for cuts in itertools.combinations(range(1, len(pieces)), count - 1)
    ]


def drs_rules(table: TextTable, scopes: pd.Series) -> pd.DataFrame:
    """Each VM's `affinity` and `anti_affinity` groups, and whether another kind of rule has it `tied`.

    RVTools lists the kinds and the names of a VM's rules side by side. A name holds within its scope.
    """
    kinds = [[_KINDS.get(key(kind)) for kind in parts(text)] for text in table.text("cluster_rule_s")]
    texts = table.text("cluster_rule_name_s")
    splits = [
        _splits(text, len(own)) if own else [()] * (not text) for text, own in zip(texts, kinds, strict=True)
    ]
    # A name may hold a comma. A true name is one that another VM has too.
    seen = collections.Counter(
        pair
        for own, scope in zip(splits, scopes, strict=True)
        for pair in {(scope, name) for split in own for name in split}
    )
    rows, unclear = [], []
    for own_kinds, own, scope in zip(kinds, splits, scopes, strict=True):
        sizes = [[seen[scope, name] for name in split] for split in own]
        score = [sum(size > 1 for size in each) for each in sizes]
        best = [index for index in range(len(own)) if score[index] == max(score)]
        unclear.append(not best or any(sizes[index] != sizes[best[0]] for index in best))
        rules = list(zip(own_kinds, own[best[0]], strict=True)) if best else []
        groups = {
            wanted: tuple(f"{scope}/{name}".removeprefix("/") for kind, name in rules if kind == wanted)
            for wanted in _KINDS.values()
        }
        rows.append(groups | {"tied": None in own_kinds})
    table.refuse(
        "cluster_rule_s",
        pd.Series(unclear, dtype=bool),
        "does not give one kind for each rule's name. Clear both cells, and use the columns affinity, "
        "anti_affinity or allowed_hosts.",
    )
    return pd.DataFrame(rows, scopes.index, [*_KINDS.values(), "tied"])


def fault_tolerance(table: TextTable, names: pd.Series, scopes: pd.Series) -> pd.DataFrame:
    """The `group` that keeps each pair's halves apart, and the halves that are `unpaired` by name.

    Such a half is `alone` too, if the cluster lists fewer halves of the other role.
    """
    states = table.text("ft_state", "fault_tolerance_state").map(key)
    protected = ~states.isin(["", "notconfigured", "disabled", "needsecondary", "no", "false", "off", "none"])
    pair = (
        "Fault Tolerance of "
        + (scopes + "/").str.removeprefix("/")
        + names.str.replace(_HALF, "", regex=True)
    )[protected]
    unpaired = (~pair.duplicated(keep=False)).reindex(names.index, fill_value=False)
    primary = table.text("ft_role").map(key).isin(["", "1", "primary"])
    balance = (unpaired * (2 * primary - 1)).groupby(scopes).transform("sum")
    groups = [(pair[vm],) if protected[vm] and not unpaired[vm] else () for vm in names.index]
    return pd.DataFrame({"group": groups, "unpaired": unpaired, "alone": unpaired & (balance != 0)})
