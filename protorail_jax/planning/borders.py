"""Joins the VMs to their hosts, and both to their clusters, which no VM leaves."""

import difflib

import numpy as np
import pandas as pd

from protorail_jax.core import names as spelling
from protorail_jax.core.errors import InputError
from protorail_jax.core.fleet import HOURS_PER_DAY
from protorail_jax.core.text import counted, listed
from protorail_jax.planner.consolidation.cluster import groups_of
from protorail_jax.planning.hosts import BORDERS
from protorail_jax.telemetry.tidy import UNNAMED_CLUSTER


def _on_listed_hosts(vms: pd.DataFrame, hosts: pd.DataFrame, source: str) -> pd.DataFrame:
    """The VMs, with their hosts spelt as in the table of hosts."""
    spelt = {}
    for column in ("host", "listed_host", "seen_host"):
        names = vms[column].fillna("")
        spelt[column] = names.replace(spelling.matched(names[names != ""], hosts.index))
    vms = vms.assign(**spelt)
    unknown = (vms["host"] != "") & ~vms["host"].isin(hosts.index)
    # A host that was retired has left its last VMs in the telemetry.
    gone = unknown & ~vms["listed"] & (vms["silent_hours"] >= HOURS_PER_DAY)
    if len(lost := vms["host"][unknown & ~gone]):
        near = difflib.get_close_matches(lost.iloc[0], hosts.index, 2, cutoff=0.5)
        raise InputError(
            f"{lost.index[0]!r} is on the host {lost.iloc[0]!r}, which {source} does not list"
            f"{f' (it has {listed(near)})' * bool(near)}. Add that host, or correct the name. "
            f"Unknown in all: {counted(lost.nunique(), 'host')}, with {counted(len(lost), 'VM')}."
        )
    return vms[~gone]


def _border(name: str, vms: pd.DataFrame, hosts: pd.DataFrame) -> pd.Series:
    """Where the hosts lack this column, each is within the border of its VMs. None for no such border."""
    placed = vms[(vms["host"] != "") & ~vms[name].isin(["", UNNAMED_CLUSTER])]
    if hosts[name].notna().any() or placed[name].nunique() < 2:
        return hosts[name]
    labels = placed.groupby("host")[name].unique()
    for host, names in labels[labels.map(len) > 1].items():
        raise InputError(
            f"The host {host!r} runs VMs of the {name}s {listed(names)}. "
            f"Add a column {name} to --hosts, or remove that of --inventory if it is no border."
        )
    return labels.str[0].reindex(hosts.index).fillna("")


def _cluster_names(borders: pd.DataFrame) -> pd.Series:
    """For rows of BORDERS: the cluster's name, with only so much of the rest as tells it from others."""
    borders = borders.fillna("").astype(str)
    names = pd.Series("", borders.index, dtype=str)
    for _, alike in borders.groupby("cluster"):
        telling = [name for name in borders if name == "cluster" or alike[name].nunique() > 1]
        if "datacenter" in telling and alike["datacenter"].nunique() == len(
            alike[["server", "datacenter"]].drop_duplicates()
        ):
            telling = [name for name in telling if name != "server"]
        names[alike.index] = ["/".join(filter(None, row)) for row in alike[telling].to_numpy()]
    # Two clusters may have come by one name, as east/a and the cluster a of the datacenter east.
    rank = borders.groupby(list(borders)).ngroup().groupby(names).rank(method="dense").astype(int)
    return names.mask(rank > 1, names + " (" + rank.astype(str) + ")")


def _clusters_of_new_vms(vms: pd.DataFrame, hosts: pd.DataFrame, borders: pd.DataFrame) -> pd.Series:
    """For VMs without a host: the one cluster that fits the borders given for each."""
    found: dict[str, str] = {}
    for given, alike in vms.groupby(list(BORDERS)):
        fitting = hosts["cluster"]
        for name, value in zip(BORDERS, given, strict=True):
            if (
                within := borders[name].fillna("").astype(str).str.casefold() == value.casefold()
            ).any() and value:
                fitting = fitting[within]
        if fitting.nunique() != 1 and not (alike["stopped"] & (alike["row"] < 0)).all():
            raise InputError(
                f"{alike.index[0]!r} has no host, and its cluster {given[2]!r} is not just one of "
                f"{listed(hosts['cluster'].unique())}. Give its host or its cluster in --inventory."
            )
        found |= dict.fromkeys(alike.index, (fitting if len(fitting) else hosts["cluster"]).iloc[0])
    return pd.Series(found, dtype=str)


def _allowed_hosts(vms: pd.DataFrame, hosts: pd.DataFrame, source: str) -> pd.Series:
    """Each VM's as a tuple of hosts, or None for any. A word is a group of hosts, or else a host."""
    words = {word for names in vms["allowed_hosts"] for word in names}
    members = hosts["groups"].explode().dropna().astype(str).str.casefold()
    meant, hosts_of = spelling.matched(words, hosts.index), {}
    for word in words:
        hosts_of[word] = {*members.index[members == word.casefold()], *filter(None, [meant.get(word)])}
        if not hosts_of[word]:
            vm_id = next(vm_id for vm_id, names in vms["allowed_hosts"].items() if word in names)
            raise InputError(
                f"The allowed_hosts of {vm_id!r} name {word!r}, which is no host of {source}, and is in no "
                "host's column groups. Correct the name."
            )
    allowed = {
        names: tuple(sorted(set().union(*(hosts_of[word] for word in names)))) or None
        for names in set(vms["allowed_hosts"])
    }
    return pd.Series([allowed[names] for names in vms["allowed_hosts"]], vms.index, object)


def joined(vms: pd.DataFrame, hosts: pd.DataFrame, source: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Both tables with their final `cluster`: a VM is in that of its host.

    The hosts gain `alone`, for those in no cluster, and `listed_cluster`, which is the plain name.
    """
    vms = _on_listed_hosts(vms, hosts, source)
    borders = pd.DataFrame({name: _border(name, vms, hosts) for name in BORDERS})
    alone, plain = borders["cluster"].eq(""), borders["cluster"]
    # A host that is alone is a cluster of its own name, and never one with a true cluster of that name.
    apart = borders.assign(
        cluster=plain.mask(alone, hosts.index.to_series()), zone=borders["zone"].mask(alone, "alone")
    )
    hosts = hosts.assign(cluster=_cluster_names(apart), alone=alone, listed_cluster=plain)
    cluster = (
        vms["host"].map(hosts["cluster"]).fillna(_clusters_of_new_vms(vms[vms["host"] == ""], hosts, borders))
    )
    role = vms["role"].mask((vms["role"] == "agent") & (vms["host"] == ""), "")  # no host would carry it
    return vms.assign(cluster=cluster, role=role, allowed_hosts=_allowed_hosts(vms, hosts, source)), hosts


def without_hosts(vms: pd.DataFrame) -> pd.DataFrame:
    """The VMs of a cluster that is to be sized anew."""
    return vms.assign(cluster=_cluster_names(vms[list(BORDERS)]), allowed_hosts=np.full(len(vms), None))


def check_affinity(vms: pd.DataFrame) -> None:
    for name, group in groups_of(vms["affinity"].to_numpy()).items():
        if len(apart := vms["cluster"].iloc[group].drop_duplicates()) > 1:
            raise InputError(
                f"Affinity {name!r} ties {listed(apart.index)} together, but they are in the clusters "
                f"{listed(apart)}, and no VM leaves its cluster. Give each cluster a group of its own."
            )
