"""The files for Kubernetes and KubeVirt: patches to review, and scripts that apply and undo them."""

import collections
import json
import shlex
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import yaml

from protorail_jax.core.text import counted
from protorail_jax.platforms import patches
from protorail_jax.platforms.manifests import Manifests, Object, Skip, dig, namespace_of
from protorail_jax.platforms.patches import ObjectName, Patch, Wanted
from protorail_jax.platforms.rendered import Rendered, comments
from protorail_jax.rates.inputs import ABSENT
from protorail_jax.rates.recommendation import Recommendation

_UNCHECKED = {
    "kubernetes": "Not checked against the cluster: under an autoscaler on CPU, or with pinned CPUs, "
    "a lower request does harm. Give --manifests.",
    "kubevirt": "Not checked against the cluster: each patch states the vCPUs as sockets, and the way "
    "back restores neither another topology nor an earlier request. Give --manifests.",
}
_GATE = """case "${UNCHECKED:-} $*" in ok\\ * | *--dry-run=server* | *--dry-run=client*) ;; *)
  echo "These patches were not checked with --manifests. To apply them anyway, set UNCHECKED=ok." >&2
  exit 2 ;;
esac
"""
# A disruption budget does not limit rollouts, so one workload rolls at a time.
_WAIT = """wait_for() {
  for word; do
    shift
    case "$word" in
      --dry-run=server | --dry-run=client) return 0 ;;
      --dry-run* | --field-manager=* | --output=*) ;;
      *) set -- "$@" "$word" ;;
    esac
  done
  kubectl rollout status --timeout="${ROLLOUT_TIMEOUT:-10m}" "$@" || ON_STALL
}
"""
_STOP = """{
    echo "The rollout of $1 $2 did not finish, so no further object was patched." >&2
    exit 1
  }"""
_KEPT_ABSENT = np.timedelta64(400, "D")  # a CronJob may run once a year


class _Quoted(str):
    """Kubernetes reads more spellings as numbers and booleans (1e3, y) than PyYAML knows to quote."""


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    pass


_Dumper.add_representer(
    _Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text), '"')
)


def _names_quoted(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _names_quoted(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_names_quoted, value))
    return _Quoted(value) if key in ("name", "namespace") else value


def _document(target: ObjectName, patch: Object) -> Object:
    metadata = {"name": target.name} | ({"namespace": target.namespace} if target.namespace else {})
    head = {"apiVersion": patches.API_VERSIONS[target.kind], "kind": target.kind, "metadata": metadata}
    return _names_quoted(head | patch)


def _script(header: str, bodies: dict[ObjectName, Object], rolling: set[ObjectName], on_stall: str) -> str:
    """Its arguments go to kubectl. It goes on past an object that is refused, and then fails itself."""
    lines = []
    for target, body in bodies.items():
        # Custom resources have no strategic merge.
        style = "merge" if target.kind == "VirtualMachine" else "strategic"
        named = [
            target.kind.lower(),
            target.name,
            *[f"--namespace={target.namespace}"] * bool(target.namespace),
        ]
        text = json.dumps(body, separators=(",", ":"), default=str)
        wait = f' && wait_for {shlex.join(named)} "$@"' * (target in rolling)
        words = ["kubectl", "patch", *named, f"--type={style}", "--patch", text]
        lines.append(f'{shlex.join(words)} "$@"{wait} || failed=1\n')
    waiting = _WAIT.replace("ON_STALL", on_stall) * bool(rolling)
    return f'#!/bin/sh\n{header}{waiting}failed=0\n{"".join(lines)}exit "$failed"\n'


def _wanted(recommendation: Recommendation) -> Iterator[Wanted]:
    table, previous = recommendation.table.set_index("vm_id"), recommendation.previous
    rows = table[["vcpus", "reserved_cores"]].join(recommendation.sizes)
    rows = rows.assign(confirmed=previous.size_confirmed if previous else "", request="", before="")
    if previous and recommendation.is_retry:
        rows = rows.assign(request=previous.request, before=previous.request_before)
        rows = rows.fillna({"request": "", "before": ""})
        rows["previous"] = rows["previous"].mask(rows["request"] != "", previous.vcpus)
    for vm_id, size, cores, seen, earlier, confirmed, request, before in rows.itertuples():
        restored = earlier == size
        size, cores, seen = (Decimal(str(number)) for number in (size, cores, round(seen, 3)))
        yield Wanted(
            vm_id, size, cores, seen, restored, confirmed == "yes", (request, before) if request else None
        )


def _patches(
    recommendation: Recommendation, form: str, manifests: Manifests | None
) -> tuple[dict[ObjectName, Patch], dict[str, str]]:
    """The patch of each object, which may change nothing; and for each VM without a change, why."""
    is_vm, objects = form == "kubevirt", recommendation.inventory.object.to_dict()
    by_target: dict[ObjectName, dict[str, list[Wanted]]] = collections.defaultdict(dict)
    found, skipped = {}, {}
    for wanted in _wanted(recommendation):
        try:
            name = objects.get(wanted.vm_id) or wanted.vm_id
            target, container = patches.vm_target(name) if is_vm else patches.container_target(name)
            if manifests is not None:
                target = target._replace(namespace=namespace_of(manifests.patchable(*target)))
            by_target[target].setdefault(container, []).append(wanted)
        except Skip as why:
            skipped[wanted.vm_id] = str(why)
    for target, places in by_target.items():
        rows = [wanted for rivals in places.values() for wanted in rivals]
        try:
            if len(rows) > (1 if "" in places else len(places)):
                raise Skip("another id names the same object; read one cluster at a time")
            patch_of = patches.vm_patch if is_vm else patches.workload_patch
            found[target] = patch_of(target, dict(zip(places, rows, strict=True)), manifests)
            skipped |= found[target].skipped
        except Skip as why:
            skipped |= dict.fromkeys((wanted.vm_id for wanted in rows), str(why))
    return found, dict(sorted(skipped.items()))


def _restarts(changed: dict[ObjectName, Patch], manifests: Manifests | None) -> pd.DataFrame:
    """The running VMs that will have a request only on paper until they restart."""
    earlier = manifests.awaiting_restart() if manifests else []
    waiting = {(namespace_of(vm), str(dig(vm, "metadata", "name"))): "an earlier change" for vm in earlier}
    waiting |= {target[1:]: "this patch" for target, patch in changed.items() if patch.restarts}
    rows = [(*name, cause) for name, cause in sorted(waiting.items())]
    return pd.DataFrame(rows, columns=["namespace", "name", "waits_with"])


def _columns(
    recommendation: Recommendation, found: dict[ObjectName, Patch], skipped: dict[str, str]
) -> dict[str, pd.Series]:
    vm_ids, previous = recommendation.table["vm_id"], recommendation.previous
    changes = {vm_id: change for patch in found.values() for vm_id, change in patch.changes.items()}
    sizes = {}
    if previous:  # what this run could not check stays as it was, while the size does
        same = previous.vcpus.reindex(vm_ids).to_numpy() == recommendation.table["vcpus"].to_numpy()
        sizes = previous.size_confirmed[vm_ids[same]].to_dict()
    for patch in found.values():
        sizes |= {vm_id: "yes" if fits else "no" for vm_id, fits in patch.size_confirmed.items()}
    columns = {
        "request": {vm_id: change.new for vm_id, change in changes.items()},
        "request_before": {
            vm_id: str(change.old) for vm_id, change in changes.items() if change.old is not None
        },
        "size_confirmed": sizes,
        "skipped": skipped,
    }
    texts = {name: vm_ids.map(lambda vm_id, own=own: own.get(vm_id, "")) for name, own in columns.items()}
    return texts | {"previous_vcpus": vm_ids.map(recommendation.sizes["previous"])}


def with_absent(recommendation: Recommendation) -> pd.DataFrame:
    """The table, and a row for each container of --previous that has no rate now.

    Its lowered request stays in force, so only this row still knows the size that it had.
    """
    table, previous = recommendation.table, recommendation.previous
    if previous is None:
        return table
    first = table.iloc[0]
    gone = previous.vcpus.mask(previous.size_confirmed == "no").dropna().index.difference(table["vm_id"])
    since = previous.table.get("absent_since", pd.Series()).reindex(gone).replace("", None)
    since = since.fillna(first["valid_from"])
    age = pd.Timestamp(first["valid_from"]) - pd.to_datetime(since, utc=True, errors="coerce")
    absent = pd.DataFrame(
        {
            "rate": previous.rate,
            "reason": "No row in the last day. Its request stays, and its size is kept for its return.",
            "guardrail": ABSENT,
            "vcpus": previous.vcpus,
            "previous_vcpus": previous.vcpus,
            "size_confirmed": previous.size_confirmed,
            "absent_since": since,
            **first[["caution", "valid_from", "valid_until", "model", "synthetic", "unsafe", "unaccepted"]],
        },
        index=gone[age < _KEPT_ABSENT],
    )
    if absent.empty:
        return table
    whole = table.astype(dict.fromkeys(table.select_dtypes("integer"), "Int64"))
    listed = pd.concat([whole, absent.rename_axis("vm_id").reset_index()], ignore_index=True)
    return listed.assign(row_count=len(listed))


def render(recommendation: Recommendation, form: str, manifests: Manifests | None) -> Rendered:
    """The patches and scripts for `form`, "kubernetes" or "kubevirt", checked against any `manifests`."""
    found, skipped = _patches(recommendation, form, manifests)
    changed = {target: patch for target, patch in found.items() if patch.changes}
    forward, back = (
        {target: getattr(each, way) for target, each in changed.items()} for way in ("forward", "back")
    )
    site, warnings = recommendation.model.site, [_UNCHECKED[form]] * (manifests is None)
    if down := [f"{target.namespace}/{target.name}" for target, patch in changed.items() if patch.outage]:
        warnings.append(
            f"Applying takes {counted(len(down), 'workload')} down until the new pods start, by the Recreate "
            f"strategy or as a StatefulSet of one pod: {', '.join(down)}."
        )
    lines = [f"Patches for {counted(len(forward), 'object')}."]
    lines += [
        f"Skipped {count:,}: {why}." for why, count in collections.Counter(skipped.values()).most_common()
    ]
    header = comments(recommendation.heading, *(each.text for each in recommendation.warnings), *warnings)
    review = header + comments(*(f"Skipped {vm_id!r}: {why}." for vm_id, why in skipped.items()))
    rolling = {target for target, patch in changed.items() if patch.restarts and form == "kubernetes"}
    beside: dict[str, str | pd.DataFrame] = {
        "apply.sh": _script(header + _GATE * (manifests is None), forward, rolling, _STOP),
        "rollback.sh": _script(comments(f"Undoes: {recommendation.heading}"), back, rolling, "return 1"),
    }
    if form == "kubevirt":
        beside["restarts.csv"] = restarts = _restarts(changed, manifests)
        lines.append(
            f"Pending restarts: {counted(len(restarts), 'VM')}. Until then a VM keeps its old request, "
            "and takes no hotplug. The budget assumes restarts "
            + (f"every {site.restart_days:g} days." if site.restart_days else "at once; see --restart_days.")
        )
    documents = (_document(target, body) for target, body in forward.items())
    text = review + yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, explicit_start=True)
    return Rendered(text, lines, warnings, beside, _columns(recommendation, found, skipped))
