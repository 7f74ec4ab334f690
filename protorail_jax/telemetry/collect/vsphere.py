"""A vCenter, through pyvmomi: the inventory in pages, and the history in batches of VMs."""

import collections
import contextlib
import datetime
import http.client
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from xml.parsers.expat import ExpatError

import numpy as np
import pandas as pd
from pyVim.connect import Disconnect, SmartConnect
from pyVmomi import vim, vmodl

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
    unread,
)
from protorail_jax.telemetry.samples import BYTES_PER_GIB, FINE_MINUTES

Properties = dict[str, Any]
_PRIVILEGE = "the role Read-only on the vCenter itself, propagated to its children"
_PAGE_OBJECTS = 500
_MOST_METRICS = 256  # VMs × counters in one query, unless vCenter's setting is lower
# Statistics level 1, the default, has all three. MHz stay true when a VM is resized or moved.
_COUNTERS = ("cpu.usagemhz.average", "mem.consumed.average", "mem.usage.average")
_DEFAULT_INTERVALS = ((300, 86400), (1800, 7 * 86400), (7200, 30 * 86400))  # a sample's seconds, and kept for
_HOST_STATE = ("connectionState", "inMaintenanceMode", "inQuarantineMode")
_VM_SIZES = ("numCpu", "memorySizeMB", "cpuReservation", "memoryReservation")
_PROPERTIES = {
    vim.Folder: ["name", "parent"],
    vim.Datacenter: ["name", "parent"],
    vim.ComputeResource: ["name", "parent", "configurationEx"],
    vim.Datastore: ["host"],
    vim.Network: ["host"],
    vim.HostSystem: [
        *("name", "parent", "vm", "datastore", "network", "summary.hardware", "config.hyperThread"),
        *("summary.currentEVCModeKey", "summary.quickStats.overallCpuUsage"),
        *(f"runtime.{name}" for name in _HOST_STATE),
    ],
    vim.VirtualMachine: [
        *("name", "datastore", "network", "runtime.host", "runtime.powerState", "runtime.connectionState"),
        *("config.template", "config.managedBy", "config.ftInfo", "config.cpuAffinity"),
        *("config.hardware.device", *(f"summary.config.{name}" for name in _VM_SIZES)),
    ],
}
_STATES = {"poweredOn": "running", "poweredOff": "stopped"}


@contextlib.contextmanager
def connected(options: SourceOptions) -> Iterator["VCenter"]:
    user, password = access.account(("GOVC_USERNAME", "GOVC_PASSWORD"))
    tls = access.tls_context(options)
    try:
        service = SmartConnect(
            host=options.address,
            user=user,
            pwd=password,
            sslContext=tls,
            httpConnectionTimeout=access.TIMEOUT_SECONDS,
        )
    except Exception as error:  # pyvmomi raises a bare one where the server is no vCenter
        raise _explained(options, error) from None
    try:
        yield VCenter(service, options)
    except (vmodl.MethodFault, OSError, http.client.HTTPException, ExpatError) as error:
        if getattr(error, "filename", None):  # our own disk, not the connection
            raise
        raise _explained(options, error) from None
    finally:
        Disconnect(service)


def _explained(options: SourceOptions, error: Exception) -> InputError:
    if isinstance(error, vim.fault.InvalidLogin):
        return access.wrong_password(options)
    if isinstance(error, vim.fault.NoPermission) and not isinstance(error, vim.fault.NotAuthenticated):
        return access.missing_privilege(options, _PRIVILEGE)
    return access.failure(options, error)


def _name(entity: Properties) -> str:
    """vCenter escapes %, / and the backslash."""
    return urllib.parse.unquote(entity["name"])


class VCenter:
    def __init__(self, service: Any, options: SourceOptions) -> None:
        self.notices: list[Notice] = []
        self._service, self._content, self._options = service, service.RetrieveContent(), options
        self._measured: dict[Any, tuple[Vm, float]] = {}  # by reference: the VM, and its host's MHz a core

    def inventory(self, progress: Progress) -> Inventory:
        content = self._content
        if content.about.apiType != "VirtualCenter":
            raise InputError(f"{self._options.source} is a host, and keeps no history; name its vCenter.")
        # vCenter hides what an account may not read, so a host could look empty.
        session = content.sessionManager.currentSession.key
        if not any(
            content.authorizationManager.HasPrivilegeOnEntity(content.rootFolder, session, ["System.Read"])
        ):
            raise access.missing_privilege(self._options, _PRIVILEGE)
        progress(0)
        found = dict(self._objects())
        hosts = {ref: self._host(ref, found) for ref in found if isinstance(ref, vim.HostSystem)}
        reach = _reach(found, hosts)
        vms = {
            ref: _vm(ref, found[ref], hosts, reach) for ref in found if isinstance(ref, vim.VirtualMachine)
        }
        _add_cpu_ties(found, hosts, vms.values())
        for ref in filter(lambda ref: isinstance(ref, vim.ClusterComputeResource), found):
            scope = f"{_datacenter(ref, found)}/{_name(found[ref])}"
            _add_rules(found[ref].get("configurationEx"), scope, hosts, vms)
        hidden = [host.host for ref, host in hosts.items() if set(found[ref].get("vm", ())) - vms.keys()]
        unsized = [vm.vm_id for vm in vms.values() if not vm.vcpus]
        self.notices += unread("some VMs of these hosts", hidden, "missing_vms")
        self.notices += unread("the sizes of these VMs, which vCenter cannot reach", unsized)
        speeds = {host.host: host.core_mhz for host in hosts.values()}
        for ref, vm in vms.items():
            if (speed := speeds.get(vm.host)) and vm.vcpus and vm.role in ("", "agent"):
                self._measured[ref] = vm, speed
        progress(1)
        return Inventory(content.about.instanceUuid, list(hosts.values()), list(vms.values()))

    def _objects(self) -> Iterator[tuple[Any, Properties]]:
        content, specs = self._content, vmodl.query.PropertyCollector
        view = content.viewManager.CreateContainerView(content.rootFolder, list(_PROPERTIES), True)
        inside = specs.TraversalSpec(type=vim.view.ContainerView, path="view")
        wanted = specs.FilterSpec(
            objectSet=[specs.ObjectSpec(obj=view, skip=True, selectSet=[inside])],
            propSet=[specs.PropertySpec(type=kind, pathSet=paths) for kind, paths in _PROPERTIES.items()],
        )
        collector = content.propertyCollector
        page = collector.RetrievePropertiesEx([wanted], specs.RetrieveOptions(maxObjects=_PAGE_OBJECTS))
        while page:
            for each in page.objects:
                for missing in each.missingSet:
                    if isinstance(missing.fault, vim.fault.NoPermission):
                        raise missing.fault
                if each.propSet:  # else it was deleted meanwhile
                    yield each.obj, {value.name: value.val for value in each.propSet}
            page = page.token and collector.ContinueRetrievePropertiesEx(page.token)

    def _host(self, ref: Any, found: dict[Any, Properties]) -> Host:
        facts = found[ref]
        host = Host(_name(facts), server=self._options.address, datacenter=_datacenter(ref, found))
        if isinstance(facts["parent"], vim.ClusterComputeResource):
            host.cluster = _name(found[facts["parent"]])
        connection, maintenance, quarantine = (facts.get(f"runtime.{name}") for name in _HOST_STATE)
        states = {"down": connection != "connected", "maintenance": maintenance, "quarantine": quarantine}
        host.state = next((state for state, holds in states.items() if holds), "up")
        if (hardware := facts.get("summary.hardware")) and hardware.numCpuCores and hardware.cpuMhz:
            host.cores, host.sockets = hardware.numCpuCores, hardware.numCpuPkgs
            host.core_mhz, host.memory_gb = hardware.cpuMhz, hardware.memorySize / BYTES_PER_GIB
            threads_are_on = getattr(facts.get("config.hyperThread"), "active", True)
            host.threads_per_core = hardware.numCpuThreads // hardware.numCpuCores if threads_are_on else 1
            if (used_mhz := facts.get("summary.quickStats.overallCpuUsage")) is not None:
                host.cpu_usage_percent = round(100 * used_mhz / (hardware.numCpuCores * hardware.cpuMhz))
        return host

    def usage(self, since: Mapping[str, int], progress: Progress) -> Iterator[pd.DataFrame]:
        manager, now = self._content.perfManager, int(self._service.CurrentTime().timestamp())
        keys = {f"{c.groupInfo.key}.{c.nameInfo.key}.{c.rollupType}": c.key for c in manager.perfCounter}
        metrics = [vim.PerformanceManager.MetricId(counterId=keys[name], instance="") for name in _COUNTERS]
        stated = [(each.samplingPeriod, each.length) for each in manager.historicalInterval if each.enabled]
        batches, batch_vms, finer_from = [], self._most_metrics() // len(metrics) or 1, now
        for step, kept in sorted(stated or _DEFAULT_INTERVALS):
            # Each interval is asked only for the time that the finer ones have forgotten. A range that
            # began before what the interval keeps would be answered from a coarser one.
            first = max((now - kept) // step + 1, (now - HISTORY_SECONDS) // step) * step
            last = min(-(-finer_from // step), now // step) * step
            starts = {
                ref: max(first, since.get(vm.unique_id, 0) // step * step)
                for ref, (vm, _) in self._measured.items()
            }
            specs = [
                vim.PerformanceManager.QuerySpec(
                    entity=ref,
                    metricId=metrics,
                    intervalId=step,
                    startTime=datetime.datetime.fromtimestamp(start, datetime.UTC),
                    endTime=datetime.datetime.fromtimestamp(last, datetime.UTC),
                    maxSample=(last - start) // step,
                    format="csv",  # pyvmomi reads it many times faster
                )
                for ref, start in starts.items()
                if start < min(last, finer_from)
            ]
            batches += [specs[at : at + batch_vms] for at in range(0, len(specs), batch_vms)]
            finer_from = min(finer_from, first)
        for number, batch in enumerate(batches):
            progress(number / len(batches))
            answers = [answer for answer in self._query(batch) if answer.value]
            if series := [_samples(each, metrics, *self._measured[each.entity]) for each in answers]:
                yield pd.DataFrame(
                    {name: np.concatenate([one[name] for one in series]) for name in series[0]}
                )
        progress(1)

    def _most_metrics(self) -> int:
        try:
            setting = self._content.setting.QueryOptions("config.vpxd.stats.maxQueryMetrics")
        except vim.fault.InvalidName:
            return _MOST_METRICS
        return min([_MOST_METRICS, *(int(each.value) for each in setting if int(each.value) > 0)])

    def _query(self, batch: list[Any]) -> list[Any]:
        """A VM that was deleted since the inventory was read fails its whole batch."""
        try:
            return self._content.perfManager.QueryPerf(batch) if batch else []
        except vmodl.fault.ManagedObjectNotFound as error:
            if len(rest := [spec for spec in batch if spec.entity != error.obj]) == len(batch):
                raise
            return self._query(rest)


def _datacenter(ref: Any, found: dict[Any, Properties]) -> str:
    """With its folders, since its name is unique only within one."""
    names: list[str] = []
    while ref in found:
        names += [_name(found[ref])] * bool(names or isinstance(ref, vim.Datacenter))
        ref = found[ref].get("parent")
    return "/".join(reversed(names))


def _reach(found: dict[Any, Properties], hosts: dict[Any, Host]) -> dict[Any, set[str]]:
    """For each datastore and network, the names of the hosts that can use it."""
    reach = collections.defaultdict(set)
    for ref, host in hosts.items():
        for shared in (*found[ref].get("datastore", ()), *found[ref].get("network", ())):
            reach[shared].add(host.host)
    for ref, facts in found.items():
        if isinstance(ref, vim.Network):
            reach[ref] |= {hosts[each].host for each in facts.get("host", ()) if each in hosts}
        for mount in facts.get("host", ()) if isinstance(ref, vim.Datastore) else ():
            # A host that is down reaches nothing, but its VMs still need their datastores.
            is_connected = mount.key in hosts and hosts[mount.key].state != "down"
            if is_connected and False in (mount.mountInfo.mounted, mount.mountInfo.accessible):
                reach[ref].discard(hosts[mount.key].host)
    return reach


def _add_cpu_ties(found: dict[Any, Properties], hosts: dict[Any, Host], vms: Iterable[Vm]) -> None:
    """A running VM cannot change its CPU. A cluster's EVC mode makes all its hosts show the same one."""
    by_cpu, alike = collections.defaultdict[object, set[str]](set), {}
    for ref, host in hosts.items():
        if host.state != "down":  # else its VMs start anew, on any CPU
            model = getattr(found[ref].get("summary.hardware"), "cpuModel", None)
            alike[host.host] = by_cpu[found[ref].get("summary.currentEVCModeKey") or model]
            alike[host.host].add(host.host)
    for vm in vms:
        if vm.state != "stopped":
            vm.needs(alike.get(vm.host, ()))


def _vm(ref: Any, facts: Properties, hosts: dict[Any, Host], reach: dict[Any, set[str]]) -> Vm:
    vcpus, memory_mb, reserved_mhz, reserved_mb = (facts.get(f"summary.config.{name}") for name in _VM_SIZES)
    host, power = hosts.get(facts.get("runtime.host")), facts["runtime.powerState"]
    vm = Vm(
        _name(facts),
        ref._moId,
        host.host if host else "",
        vcpus or None,
        memory_mb / 1024 if memory_mb else None,
        _STATES.get(power, str(power)),
        reserved_mhz=reserved_mhz or None,
        reserved_memory_gb=reserved_mb / 1024 if reserved_mb else None,
    )
    manager = facts.get("config.managedBy")
    if facts.get("config.template"):
        vm.role = "template"
    elif manager and manager.type == "placeholderVm":
        vm.role = "placeholder"
    elif manager and (manager.extensionKey == "com.vmware.vim.eam" or manager.type == "vcls-entity"):
        vm.role = "agent"
    if pair := facts.get("config.ftInfo"):
        vm.anti_affinity.append(f"Fault Tolerance {min(pair.instanceUuids)}")
    ties = {
        "Fault Tolerance": pair,
        "vCenter cannot reach it": facts.get("runtime.connectionState") != "connected",
        "CPU affinity": getattr(facts.get("config.cpuAffinity"), "affinitySet", None),
        "a device of its host": any(map(_is_of_host, facts.get("config.hardware.device", ()))),
    }
    vm.tied_by = next((tie for tie, holds in ties.items() if holds), "")
    for shared in (*facts.get("datastore", ()), *facts.get("network", ())):
        vm.needs(reach[shared])
    return vm


def _is_of_host(device: Any) -> bool:
    """Whether the device keeps its VM from migrating."""
    kinds = vim.vm.device
    drives = (kinds.VirtualCdrom, kinds.VirtualFloppy, kinds.VirtualSerialPort, kinds.VirtualParallelPort)
    if isinstance(device, drives) and isinstance(device.backing, kinds.VirtualDevice.DeviceBackingInfo):
        connected = device.connectable and device.connectable.connected
        return bool(connected) and device.backing.deviceName.startswith("/")  # a path on the host
    passed_through = (kinds.VirtualPCIPassthrough, kinds.VirtualSriovEthernetCard, kinds.VirtualUSB)
    return isinstance(device, passed_through) or getattr(device, "sharedBus", "noSharing") != "noSharing"


def _add_rules(config: Any, scope: str, hosts: dict[Any, Host], vms: dict[Any, Vm]) -> None:
    """A cluster's DRS rules. Their names are unique only within it, which `scope` names."""
    groups = {group.name: group for group in config.group}
    for rule in filter(lambda rule: rule.enabled, config.rule):
        if isinstance(rule, vim.cluster.VmHostRuleInfo):
            group = groups.get(rule.affineHostGroupName or rule.antiAffineHostGroupName)
            named = {hosts[ref].host for ref in getattr(group, "host", ()) if ref in hosts}
            allowed = named if rule.affineHostGroupName else {host.host for host in hosts.values()} - named
            for vm in filter(None, map(vms.get, getattr(groups.get(rule.vmGroupName), "vm", ()))):
                (vm.must_run_on if rule.mandatory else vm.should_run_on).append(allowed)
        elif isinstance(rule, vim.cluster.AffinityRuleSpec | vim.cluster.AntiAffinityRuleSpec):
            together = isinstance(rule, vim.cluster.AffinityRuleSpec)
            for vm in filter(None, map(vms.get, rule.vm)):
                (vm.affinity if together else vm.anti_affinity).append(f"{scope}/{rule.name}")
    for override in config.drsVmConfig:
        if override.enabled is False and override.key in vms:
            vms[override.key].tied_by = "DRS is off for it"


def _samples(answer: Any, metrics: list[Any], vm: Vm, core_mhz: float) -> dict[str, np.ndarray]:
    """One VM's answer. vCenter stamps a sample with its end, and gives -1 where it has no value."""
    if isinstance(answer, vim.PerformanceManager.EntityMetricCSV):
        info = answer.sampleInfoCSV.replace("Z", "").split(",") if answer.sampleInfoCSV else []
        steps, ends = np.array(info[::2], np.int64), np.array(info[1::2], "datetime64[s]").astype(np.int64)
        values = {each.id.counterId: [v or -1 for v in each.value.split(",")] for each in answer.value}
    else:
        steps = np.array([each.interval for each in answer.sampleInfo], np.int64)
        ends = np.array([each.timestamp.timestamp() for each in answer.sampleInfo], np.int64)
        values = {each.id.counterId: each.value for each in answer.value}
    series = (np.array(values.get(metric.counterId, ()), float) for metric in metrics)
    mhz, consumed_kib, active = (
        np.where(each < 0, np.nan, each) if len(each) == len(ends) else ends * np.nan for each in series
    )
    return {
        "unique_id": np.full(len(ends), vm.unique_id, object),
        "seconds": ends - steps,
        "sample_minutes": steps // 60,
        "mean_minutes": np.where(steps > 60 * FINE_MINUTES, steps / 60, np.nan),
        "cpu_peak": mhz / (core_mhz * (vm.vcpus or np.nan)),
        "mem_peak": (consumed_kib / 2**20 / (vm.memory_gb or np.nan)).clip(max=1),  # it may have been larger
        "mem_active": active / 10_000,  # hundredths of a percent
    }
