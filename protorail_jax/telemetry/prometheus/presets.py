"""What to ask of each exporter.

In the queries, `$match` stands for the user's label matchers and `$window` for that of rate(). Rates are
taken for each series before any aggregation, so that a counter's reset is harmless. `max by ($keys)` drops
the duplicates that a restart or a second scraper leaves, and keeps clusters and hosts apart.
"""

import dataclasses
import json
import re
import string
from collections.abc import Callable

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry.options import DataOptions
from protorail_jax.telemetry.prometheus import naming
from protorail_jax.telemetry.prometheus.naming import Identity, Info, Known, Labels


@dataclasses.dataclass(frozen=True)
class Preset:
    metric: str  # without which nothing can be read
    keys: tuple[str, ...]  # the labels that name a series
    unit: str
    usage: str
    vcpus: str | None
    memory_bytes: str | None
    identify: Callable[[Labels, Known], Identity]
    infos: tuple[Info, ...] = ()
    place: str | None = None  # the label within whose value the keys are unique
    last_seen: str | None = None  # when each VM was scraped, with the label that names its host
    listed: str | None = None  # likewise, but for every guest, be it stopped or a template
    running: str | None = None  # above 0 for a guest that runs; without it, all that are listed do
    unmovable: str | None = None  # 1 for a guest that cannot migrate
    containers: bool = False  # they have replicas, and their usage may be many times their size


def _requests(resource: str) -> str:
    """A native sidecar is an init container. A pod that has ended keeps its requests."""
    return (
        f'max by ($keys) (kube_pod_container_resource_requests{{resource="{resource}",$match}} '
        f'or kube_pod_init_container_resource_requests{{resource="{resource}",$match}}) '
        "unless on (cluster, namespace, pod, exported_namespace, exported_pod) "
        'kube_pod_status_phase{phase=~"Succeeded|Failed"} == 1'
    )


PRESETS = {
    "libvirt": Preset(
        metric="libvirt_domain_info_cpu_time_seconds_total",
        keys=("domain",),
        unit="cores",
        # The counter of a domain that is shut off stands at 0.
        usage="max by ($keys) (rate($metric{$match}[$window]) and $metric{$match} > 0)",
        vcpus="max by ($keys) (libvirt_domain_info_virtual_cpus{$match})",
        memory_bytes="max by ($keys) (libvirt_domain_info_maximum_memory_bytes{$match})",
        identify=naming.libvirt_domain,
        infos=(naming.OPENSTACK,),
        place="instance",
        last_seen="max by ($keys) (timestamp($metric{$match}) and $metric{$match} > 0)",
        listed="max by ($keys) (timestamp($metric{$match}))",
        running="max by ($keys) ($metric{$match})",
    ),
    "kubevirt": Preset(
        metric="kubevirt_vmi_cpu_usage_seconds_total",
        keys=("namespace", "name"),
        unit="cores",
        usage="max by ($keys) (rate($metric{$match}[$window]) "
        "or rate(kubevirt_vmi_cpu_usage_seconds{$match}[$window]))",
        vcpus="count by ($keys) (count by ($keys, id) "
        "(kubevirt_vmi_vcpu_seconds_total{$match} or kubevirt_vmi_vcpu_seconds{$match})) "
        "or max by ($keys) (vmi:kubevirt_vmi_vcpu:count{$match})",
        memory_bytes="max by ($keys) (kubevirt_vmi_memory_domain_bytes{$match})",
        identify=naming.virtual_machine,
        place="node",
        last_seen="max by ($keys) (timestamp($metric{$match}))",
        listed="max by ($keys) (timestamp($metric{$match}))",
        unmovable="max by ($keys) (kubevirt_vmi_non_evictable{$match})",
    ),
    "cadvisor": Preset(
        metric="container_cpu_usage_seconds_total",
        keys=("namespace", "pod", "container"),
        unit="cores",
        usage='max by ($keys) (rate($metric{container!="",container!="POD",$match}[$window]))',
        vcpus=_requests("cpu"),
        memory_bytes=_requests("memory"),
        identify=naming.workload,
        infos=tuple(naming.OWNERS.values()),
        containers=True,
    ),
    "proxmox": Preset(
        metric="pve_cpu_usage_ratio",
        keys=("id",),
        unit="share",
        usage='max by ($keys) ($metric{id=~"(qemu|lxc)/.+",$match}) '
        "unless max by ($keys) (pve_up{$match}) == 0",
        vcpus='max by ($keys) (pve_cpu_usage_limit{id=~"(qemu|lxc)/.+",$match})',
        memory_bytes='max by ($keys) (pve_memory_size_bytes{id=~"(qemu|lxc)/.+",$match})',
        identify=naming.proxmox_guest,
        infos=(naming.PROXMOX_GUEST, naming.PROXMOX_CLUSTER),
        place="instance",
        last_seen="max by ($keys, node) (timestamp(pve_guest_info{$match}))",
        listed="max by ($keys, node, template) (timestamp(pve_guest_info{$match}))",
        running="max by ($keys) (pve_up{$match})",
    ),
}

_MATCHER = re.compile(
    r"""\s*([a-zA-Z_]\w*)\s*(=~|!~|!=|=)\s*("(?:[^"\\\n]|\\.)*"|[^,"'{}]*)\s*(?:,|\Z)""", re.ASCII
)


def matchers(selector: str | None, only: dict[str, str] | None = None) -> str:
    """`--selector`, or its matchers on the labels `only`, renamed. Each value stays within its quotes."""
    text, position, kept = (selector or "").strip(), 0, []
    if text.startswith("{") and text.endswith("}"):
        text = text[1:-1].strip()
    while position < len(text):
        if not (matcher := _MATCHER.match(text, position)):
            raise InputError(
                f'--selector={selector!r} must be label matchers, such as namespace="a",pod=~"b.*".'
            )
        label, operator, value = matcher.groups()
        if only is None or label in only:  # a shell may have taken the quotes
            quoted = value if value.startswith('"') else json.dumps(value.strip(), ensure_ascii=False)
            kept.append(f"{only[label] if only else label}{operator}{quoted}")
        position = matcher.end()
    return ",".join(kept)


def _grouping(keys: tuple[str, ...]) -> str:
    return ", ".join(["cluster", *keys, *(f"exported_{key}" for key in keys if key in naming.EXPORTED)])


def _selected(query: str, keys: tuple[str, ...], selector: str | None) -> str:
    """A query on facts, which may come from another exporter than usage, whose other labels differ.

    So the series that match the whole selector come first, and then those that match it on the keys.
    """
    plain = {key: key for key in ("cluster", *keys)}
    exported = plain | {key: f"exported_{key}" for key in keys if key in naming.EXPORTED}
    matches = dict.fromkeys(matchers(selector, only) for only in (None, plain, exported))
    queries = (string.Template(query).substitute(keys=_grouping(keys), match=match) for match in matches)
    return f" or on ({_grouping(keys)}) ".join(f"({each})" for each in queries)


def info_query(info: Info, selector: str | None) -> str:
    """Two hours, since a rate outlasts its pod by some minutes."""
    query = f"max by ($keys, {', '.join(info.facts)}) (max_over_time({info.metric}{{$match}}[2h]))"
    return _selected(query, info.keys, selector)


def resolve(options: DataOptions) -> Preset:
    """The preset with its blanks filled in, or one made of the user's own queries."""
    if bool(options.preset) == bool(options.cpu_query):
        raise InputError(f"Prometheus needs either --preset ({', '.join(PRESETS)}) or --cpu_query.")
    if options.preset is None:
        return _own(options)
    preset = PRESETS[options.preset]
    keys = (*preset.keys, *filter(None, [preset.place]))

    def fact(query: str | None) -> str | None:
        return query and _selected(query.replace("$metric", preset.metric), keys, options.selector)

    blanks = {
        "keys": _grouping(keys),
        "match": matchers(options.selector),
        "window": f"{options.rate_minutes}m",
    }
    return dataclasses.replace(
        preset,
        usage=string.Template(preset.usage).substitute(blanks, metric=preset.metric),
        vcpus=options.vcpus_query or fact(preset.vcpus),
        memory_bytes=fact(preset.memory_bytes),
        last_seen=fact(preset.last_seen),
        # The whole selector holds here, or guests outside it would be planned.
        listed=preset.listed and string.Template(preset.listed).substitute(blanks, metric=preset.metric),
        running=fact(preset.running),
        unmovable=fact(preset.unmovable),
    )


def _own(options: DataOptions) -> Preset:
    if options.cpu_unit is None:
        raise InputError("--cpu_query needs --cpu_unit: cores, share (0 to 1) or percent (0 to 100).")
    if options.selector:
        raise InputError("--selector narrows a preset; put the matchers in --cpu_query itself.")

    def identify(labels: Labels, _: Known) -> Identity:
        return naming.by_own_labels(labels, options.id_labels)

    usage = str(options.cpu_query)
    return Preset("", (), options.cpu_unit, usage, options.vcpus_query, None, identify, place="instance")
