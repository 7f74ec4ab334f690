"""Scripts that make a plan's moves, or take them back: a template, the steps, and the last checks."""

import re
import shlex
from collections.abc import Iterator
from importlib import resources

import pandas as pd

from protorail_jax.planning.options import PLATFORMS
from protorail_jax.telemetry import identity

NAME = re.compile(rf"({'|'.join(PLATFORMS)})\.(.+\.)?(?P<action>apply|rollback)\.(sh|ps1)")  # of any script
_ONE_CLUSTER_AT_A_TIME = ("proxmox", "kubevirt")  # their tools reach no other
_EMPTIED = ("freed", "maintenance", "quarantine")  # roles of hosts
_MOST_NAME_LETTERS = 60


def _powershell(s: str) -> str:
    """PowerShell takes typographic single quotes for quotes too."""
    return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", s) + "'"


def _template(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text(encoding="utf-8")


def _calls(
    action: str, moves: pd.DataFrame, vms: pd.DataFrame, freed: list[str]
) -> Iterator[tuple[str, ...] | str]:
    """The lines after the template: comments, and calls as a function with its words."""
    steps = moves[["step", "vm_id", "from_host", "to_host"]].astype(str).to_numpy()
    visited = pd.Series(steps[:, 2:].ravel()).groupby(steps[:, 1].repeat(2)).agg(set)
    if len(templates := vms.loc[vms.index.isin(steps[:, 1]) & (vms["role"] == "template"), "name"]):
        yield ("templates", *templates)
    if action == "apply" and (shrunk := vms["shrunk"].sum()):
        yield ("resized", str(shrunk))
    yield "# Step, VM, its id if known, from, to."
    for number, vm_id, origin, target in steps if action == "apply" else steps[::-1, [0, 1, 3, 2]]:
        others = sorted(visited[vm_id] - {origin, target})
        yield ("step", number, vms.at[vm_id, "name"], vms.at[vm_id, "unique_id"], origin, target, *others)
    yield "\n# The last checks: each VM with its id and its host, then each emptied host with its agents."
    yield ("settle",)
    agents, placed = vms[vms["role"] == "agent"], vms[(vms["role"] != "agent") & (vms["host"] != "")]
    for row in placed[["name", "unique_id", "planned_host" if action == "apply" else "host"]].to_numpy():
        yield ("expect", *row)
    for host in freed if action == "apply" else ():
        yield ("expect_empty", host, *agents["name"][agents["host"] == host])
    yield ("finish",)


def _script(platform: str, calls: list[tuple[str, ...] | str]) -> str:
    if platform == "vsphere":  # without the mark, Windows PowerShell reads another encoding
        head, quote = "\ufeff" + _template("vsphere.ps1"), _powershell
    else:
        head, quote = _template("common.sh") + "\n" + _template(f"{platform}.sh"), shlex.quote
    lines = (call if isinstance(call, str) else " ".join([call[0], *map(quote, call[1:])]) for call in calls)
    return "\n".join([head, *lines, ""])


def scripts(
    moves: pd.DataFrame, vms: pd.DataFrame, hosts: pd.DataFrame, platform: str | None
) -> dict[str, str]:
    """By file name. With several clusters each has its own, and some platforms one for all as well.

    Args:
        moves: the rows of moves.csv. A VM with no host, or one that is down, is started and not migrated.
        vms: by id, each VM's `name`, `unique_id`, `role`, `cluster`, `host`, `planned_host`, and
            whether the plan has it `shrunk`.
        hosts: the rows of hosts.csv.
        platform: one of PLATFORMS, or None for all.
    """
    if moves.empty:
        return {}
    moves = moves[~moves["vm_id"].map(vms["host"]).isin(["", *hosts["host"][hosts["role"] == "down"]])]
    clusters, several = list(moves["cluster"].unique()), vms["cluster"].nunique() > 1
    labels = [re.sub(r"[^\w-]+", "_", name.casefold())[:_MOST_NAME_LETTERS] or "_" for name in clusters]
    labels = [
        re.sub(r" \((\d+)\)", r".\1", label) for label in identity.unique([(label,) for label in labels])
    ]
    found = {}
    for label, own in [
        ("", clusters),
        *((f"{label}.", [name]) for label, name in zip(labels, clusters, strict=True)),
    ]:
        if not clusters or (label and not several):
            continue
        emptied = hosts["role"].isin(_EMPTIED) & ~hosts["host"].isin(
            vms["planned_host"][vms["role"] != "agent"]
        )
        freed = hosts["host"][hosts["cluster"].isin(own) & emptied]
        for action in ("rollback", "apply"):
            calls = list(
                _calls(action, moves[moves["cluster"].isin(own)], vms[vms["cluster"].isin(own)], list(freed))
            )
            for each in [platform] if platform else PLATFORMS:
                if label or not (several and each in _ONE_CLUSTER_AT_A_TIME):
                    found[f"{each}.{label}{action}.{'ps1' if each == 'vsphere' else 'sh'}"] = _script(
                        each, calls
                    )
    return found


def of_waves(
    moves: pd.DataFrame, vms: pd.DataFrame, hosts: pd.DataFrame, waves: pd.DataFrame, platform: str | None
) -> dict[str, str]:
    """As `scripts`, for each wave that has moves. `waves` has the rows of waves.csv."""
    found = {}
    for wave, own in moves.groupby("wave"):
        vms = vms.assign(planned_host=own.groupby("vm_id")["to_host"].last().combine_first(vms["host"]))
        roles = hosts["role"].mask(hosts["host"].isin(waves["host"][waves["wave"] == wave]), "maintenance")
        for name, text in scripts(own, vms, hosts.assign(role=roles), platform).items():
            start, action, suffix = name.rsplit(".", 2)
            found[f"{start}.wave-{wave:02d}.{action}.{suffix}"] = text
        vms = vms.assign(host=vms["planned_host"])
    return found
