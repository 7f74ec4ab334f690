"""A Proxmox VE cluster, through proxmoxer. Its API has no batch form for a guest's settings or history."""

import collections
import contextlib
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
import requests
from proxmoxer import AuthenticationError, ProxmoxAPI, ResourceException

from protorail_jax.core.errors import InputError
from protorail_jax.core.notices import Notice
from protorail_jax.core.progress import Progress
from protorail_jax.telemetry.collect import access
from protorail_jax.telemetry.collect.options import SourceOptions
from protorail_jax.telemetry.collect.records import (
    HISTORY_SECONDS,
    Host,
    Inventory,
    Vm,
    history_id,
    unread,
)
from protorail_jax.telemetry.formats.documents import Json
from protorail_jax.telemetry.formats.proxmox import SLOT_SECONDS, history
from protorail_jax.telemetry.samples import BYTES_PER_GIB

_PRIVILEGE = "the role PVEAuditor on /, propagated; so does an API token that has privileges of its own"
_NEEDED = {"/nodes": "Sys.Audit", "/vms": "VM.Audit", "/storage": "Datastore.Audit"}
_LONGEST_MINUTES = 180  # maxima over longer times add up to far more than a host ever carried
_BATCH_GUESTS = 100
_DISK = re.compile(r"(ide|sata|scsi|virtio|efidisk|tpmstate|unused|mp)\d+|rootfs")
_DEVICE = re.compile(r"(hostpci|usb|dev|virtiofs|serial|parallel)\d+")


@contextlib.contextmanager
def connected(options: SourceOptions) -> Iterator["ProxmoxCluster"]:
    name, secret = access.account(("PROXMOX_USER", "PROXMOX_PASSWORD"))
    user, _, token = name.partition("!")
    if token and max(map(ord, name + secret)) > 0xFF:  # they go into a header, which is Latin-1
        raise InputError("The API token's name or secret holds a character that no token has; copy it again.")
    login = {"token_name": token, "token_value": secret} if token else {"password": secret}
    try:
        api = ProxmoxAPI(
            options.address,
            user=user,
            verify_ssl=access.verify(options),
            timeout=access.TIMEOUT_SECONDS,
            **login,
        )
        yield ProxmoxCluster(api, options)
    except AuthenticationError as error:
        # proxmoxer raises it for any failed login, even a proxy's 502, and has the status only in its text.
        if (code := re.search(r"code: (\d+)$", str(error))) and code[1] != "401":
            raise access.failure(options, ConnectionError(f"HTTP {code[1]} at the login")) from None
        raise access.wrong_password(options) from None
    except (ResourceException, requests.RequestException) as error:
        status = getattr(error, "status_code", None)
        raise access.by_status(options, status, error, _PRIVILEGE) from None


class ProxmoxCluster:
    def __init__(self, api: Any, options: SourceOptions) -> None:
        self.notices: list[Notice] = []
        self._api, self._options = api, options
        self._measured: list[Vm] = []
        self._created: dict[str, int] = {}  # by unique id: the second, or 0 if it is not known
        self._cpu_models: dict[str, str] = {}  # by node

    def _of_guest(self, vm: Vm, what: str, **parameters: str) -> Any:
        """None if the guest has left its node since it was listed, or never had a history."""
        try:
            return self._api.get(f"nodes/{vm.host}/{vm.unique_id}/{what}", **parameters)
        except ResourceException as error:
            if error.status_code != 500:
                raise
            return None

    def inventory(self, progress: Progress) -> Inventory:
        get = self._api.get
        # Proxmox leaves out what an account may not read, so a node could look empty.
        for path, privilege in _NEEDED.items():
            if not get("access/permissions", path=path).get(path, {}).get(privilege):
                raise access.missing_privilege(self._options, _PRIVILEGE)
        resources, members = get("cluster/resources"), get("cluster/status")
        cluster: Json = next(
            (each for each in members if each["type"] == "cluster"), {"name": "", "quorate": 1}
        )
        if not cluster["quorate"]:
            raise InputError(f"{self._options.source} has no quorum, so its view is old; name another node.")
        modes = get("cluster/ha/status/manager_status").get("manager_status", {}).get("node_status", {})
        hosts = [self._host(each, cluster["name"], modes) for each in resources if each["type"] == "node"]
        online = {host.host for host in hosts if host.state != "down"}
        bridges, storages = collections.defaultdict(set), collections.defaultdict(set)
        for node in sorted(online):
            for bridge in get(f"nodes/{node}/network", type="any_bridge"):
                bridges[bridge["iface"]].add(node)
        for each in resources:
            if each["type"] == "storage" and each.get("shared") and each.get("status") == "available":
                storages[each["storage"]].add(each["node"])
        guests = [each for each in resources if each["type"] in ("qemu", "lxc")]
        vms = list(map(_vm, guests))
        for number, vm in enumerate(vms):
            progress(number / len(vms))
            if vm.host in online and (config := self._of_guest(vm, "config")):
                _add_ties(vm, config, storages, bridges)
                if vm.state != "stopped" and _shows_cpu_of_host(config):
                    models = self._cpu_models
                    vm.needs(node for node in models if models[node] == models[vm.host])
                vm.creation_mark, self._created[vm.unique_id] = _creation(config)
                self._measured += [vm] * (not vm.role)
            else:
                vm.tied_by = "its settings could not be read"
        failed = [vm.vm_id for vm in vms if vm.tied_by == "its settings could not be read"]
        self.notices += unread("the settings and history of these guests", failed)
        self._add_rules(
            {vm.unique_id.replace("qemu/", "vm:").replace("lxc/", "ct:"): vm for vm in vms}, online
        )
        progress(1)
        return Inventory(cluster["name"] or hosts[0].host, hosts, vms)

    def _host(self, node: Json, cluster: str, modes: Json) -> Host:
        host = Host(node["node"], cluster=cluster, state="down")
        if node.get("status") == "online":
            status = self._api.get(f"nodes/{host.host}/status")
            cpu = status["cpuinfo"]
            self._cpu_models[host.host] = cpu.get("model", "")
            # Its `mhz` is one core's clock at this moment, and says nothing of the node's speed.
            host.cores, host.sockets = cpu["cores"], cpu["sockets"]
            host.threads_per_core = max(cpu["cpus"] // cpu["cores"], 1)
            host.memory_gb = status["memory"]["total"] / BYTES_PER_GIB
            host.state = "maintenance" if modes.get(host.host) == "maintenance" else "up"
        return host

    def _add_rules(self, vms: dict[str, Vm], nodes: set[str]) -> None:
        """HA's rules, which were groups before version 9. `vms` are by HA's name for them."""
        get = self._api.get
        services = {each["sid"]: each for each in get("cluster/ha/resources")}
        if int(get("version")["version"].split(".")[0]) >= 9:
            rules = get("cluster/ha/rules")
        else:
            rules = [
                group | {"type": "node-affinity", "strict": group.get("restricted"), "resources": sid}
                for group in get("cluster/ha/groups")
                for sid, service in services.items()
                if service.get("group") == group["group"]
            ]
        for rule in filter(lambda rule: not rule.get("disable"), rules):
            for sid in filter(vms.__contains__, rule["resources"].split(",")):
                vm, negative = vms[sid], rule.get("affinity") == "negative"
                if rule["type"] == "resource-affinity":
                    (vm.anti_affinity if negative else vm.affinity).append(rule["rule"])
                    continue
                ranks = {node: int(rank or 0) for node, _, rank in map(_at_colon, rule["nodes"].split(","))}
                ranks = dict.fromkeys(nodes - ranks.keys(), 0) if negative else ranks
                if rule.get("strict"):
                    vm.must_run_on.append(set(ranks))
                best = {node for node, rank in ranks.items() if rank == max(ranks.values())}
                returns = services.get(sid, {}).get("failback", 1) and not rule.get("nofailback")
                if returns and not (rule.get("strict") and best == set(ranks)):
                    vm.should_run_on.append(best)

    def usage(self, since: Mapping[str, int], progress: Progress) -> Iterator[pd.DataFrame]:
        oldest, failed = int(time.time()) - HISTORY_SECONDS, []
        ends = collections.defaultdict[str, dict[str, int]](dict)  # by VMID, for each guest that has had it
        for key, end in since.items():
            ends[_vmid(key)][key] = end
        for at in range(0, len(self._measured), _BATCH_GUESTS):
            parts = []
            for number, vm in enumerate(self._measured[at : at + _BATCH_GUESTS], at):
                progress(number / len(self._measured))
                key = history_id(vm.unique_id, vm.creation_mark)
                # Proxmox keeps its history by VMID, so the older part may be of a destroyed guest.
                of_others = [end for other, end in ends[_vmid(key)].items() if other != key]
                born = max([self._created[vm.unique_id], *of_others])
                if (found := self._history(vm, max(oldest, born, since.get(key, 0)))) is None:
                    failed.append(vm.vm_id)
                parts += [part[part["seconds"] >= born].assign(unique_id=key) for part in found or ()]
            if parts:
                yield pd.concat(parts)
        self.notices += unread("the history of these guests", failed)
        progress(1)

    def _history(self, vm: Vm, start: int) -> list[pd.DataFrame] | None:
        """None if any request fails. The next run starts after the last sample, and would leave a hole."""
        parts = []
        for timeframe in ("day", "week", "month"):  # ever coarser, until one reaches back to `start`
            points = self._of_guest(vm, "rrddata", timeframe=timeframe, cf="MAX")
            if not points and timeframe == "day":
                return None if vm.state == "running" else []  # it may never have run
            if points is None:
                return None
            if not points:
                break
            samples = history(points)
            minutes = samples["sample_minutes"]
            parts.append(samples[(samples["seconds"] + 60 * minutes > start) & (minutes <= _LONGEST_MINUTES)])
            if points[0]["time"] <= start + SLOT_SECONDS:
                break
        return parts


def _vmid(key: str) -> str:
    """The number in a `history_id`. VMs and containers draw on the same numbers."""
    return key.partition("@")[0].partition("/")[2]


def _settings(value: object) -> dict[str, str]:
    return dict(part.split("=", 1) for part in str(value).split(",") if "=" in part)


def _creation(config: Json) -> tuple[str, int]:
    """A mark that the next guest with this VMID will not have, and the second of its creation, or 0.

    The UUID comes first, since a clone gets a new one. A container has only its generated MAC address.
    """
    created = _settings(config.get("meta")).get("ctime", "")
    uuid, address = _settings(config.get("smbios1")).get("uuid"), _settings(config.get("net0")).get("hwaddr")
    return (uuid or created or address or "none").lower(), int(created) if created.isdecimal() else 0


def _shows_cpu_of_host(config: Json) -> bool:
    return any(part.removeprefix("cputype=") in ("host", "max") for part in config.get("cpu", "").split(","))


def _at_colon(text: str) -> tuple[str, str, str]:
    return text.strip().partition(":")


def _vm(guest: Json) -> Vm:
    return Vm(
        guest.get("name") or guest["id"],
        guest["id"],
        guest["node"],
        guest.get("maxcpu") or None,
        guest.get("maxmem", 0) / BYTES_PER_GIB or None,
        # A guest of a node that is offline has the status "unknown", and may well be running.
        guest["status"] if guest.get("status") in ("stopped", "paused", "suspended") else "running",
        role="template" if guest.get("template") else "",
    )


def _add_ties(vm: Vm, config: Json, storages: dict[str, set[str]], bridges: dict[str, set[str]]) -> None:
    """`storages` has the nodes of each shared storage, and `bridges` those of each bridge."""
    for key, value in config.items():
        parts, settings = str(value).split(","), _settings(value)
        volume = next(
            (part for part in parts if "=" not in part), settings.get("file", settings.get("volume"))
        )
        if _DISK.fullmatch(key) and volume not in (None, "none") and settings.get("shared") != "1":
            storage = str(volume).partition(":")[0]
            if storage in storages:
                vm.needs(storages[storage])
            elif "cloudinit" not in str(volume):  # which is made anew on the target
                vm.tied_by = "a local disk"
                vm.needs({vm.host})
        elif _DEVICE.fullmatch(key) and value != "socket" and "spice" not in (volume, settings.get("host")):
            vm.tied_by = "a device of its host"
        elif re.fullmatch(r"net\d+", key) and "bridge" in settings:
            vm.needs(bridges[settings["bridge"]])
