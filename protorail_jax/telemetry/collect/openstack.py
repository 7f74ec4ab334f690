"""An OpenStack cloud: the inventory from Nova through openstacksdk, and the usage from Prometheus."""

import collections
import contextlib
import os
import re
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import keystoneauth1.exceptions
import numpy as np
import openstack
import pandas as pd

from protorail_jax.core.errors import InputError
from protorail_jax.core.notices import Notice
from protorail_jax.core.progress import Progress
from protorail_jax.telemetry import load, prometheus, tidy
from protorail_jax.telemetry.collect import access
from protorail_jax.telemetry.collect.options import SourceOptions
from protorail_jax.telemetry.collect.records import HISTORY_SECONDS, Host, Inventory, Vm, unread
from protorail_jax.telemetry.options import DataOptions

Json = dict[str, Any]
_PRIVILEGE = "the role admin; an application credential can limit that to reading (docs/collect.md)"
_MICROVERSION = "2.53"  # Pike's. From 2.88 on, a hypervisor has no sizes.
_PAGE = 1000
_STATES = {"SHUTOFF": "stopped", "SHELVED": "stopped", "SUSPENDED": "suspended", "PAUSED": "paused"}
# Extra specs that ask for hardware of which the plan keeps no count.
_HARDWARE = re.compile(
    r"(resources\w*|trait\w*|pci_passthrough|accel|capabilities):.*|hw:(mem_page_size|pmem)"
)


@contextlib.contextmanager
def connected(options: SourceOptions) -> Iterator["Cloud"]:
    names = {"username": "PROTORAIL_USER", "password": "PROTORAIL_PASSWORD"}
    settings: Json = {key: os.environ[name] for key, name in names.items() if os.environ.get(name)}
    if options.ca_file or options.insecure:  # else as clouds.yaml has it
        settings |= {"verify": not options.insecure, "cacert": access.verify(options) or None}
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # of --insecure, at every request
            openstack.connect(cloud=options.address, api_timeout=access.TIMEOUT_SECONDS, **settings) as cloud,
        ):
            # Whatever its policy says, Nova hides other projects' server groups from all but administrators.
            login: Any = cloud.session.auth
            if not any("admin" in role for role in login.get_access(cloud.session).role_names):
                raise access.missing_privilege(options, _PRIVILEGE)
            yield Cloud(cloud, options)
    except (openstack.exceptions.ConfigException, keystoneauth1.exceptions.AuthPluginException) as error:
        raise InputError(f"{options.source} is not set up ({error}); check clouds.yaml.") from None
    except (openstack.exceptions.SDKException, keystoneauth1.exceptions.ClientException) as error:
        status = getattr(error, "status_code", None) or getattr(error, "http_status", None)
        raise access.by_status(options, status, error, _PRIVILEGE) from None


class Cloud:
    def __init__(self, connection: Any, options: SourceOptions) -> None:
        self.notices: list[Notice] = []
        self._connection, self._options = connection, options
        self._domains: dict[str, Vm] = {}  # by libvirt's name for them

    def _get(self, path: str, **parameters: Any) -> Json:
        response = self._connection.compute.get(path, params=parameters, microversion=_MICROVERSION)
        openstack.exceptions.raise_from_response(response)
        return response.json()

    def _pages(self, path: str, key: str, **parameters: Any) -> Iterator[Json]:
        """Until a page is empty, since the cloud may have a lower limit than ours."""
        start: Json = {}
        count = 0
        while page := self._get(path, limit=_PAGE, **parameters, **start)[key]:
            yield from page
            count += len(page)
            start = {"offset": count} if key == "server_groups" else {"marker": page[-1]["id"]}

    def inventory(self, progress: Progress) -> Inventory:
        progress(0)
        region = self._connection.config.get_region_name() or ""
        aggregates = self._get("/os-aggregates")["aggregates"]
        zones = {
            each["host"]: each["zone"]
            for each in self._get("/os-services", binary="nova-compute")["services"]
        }
        hosts, kinds, alike = [], {}, collections.defaultdict(set)
        for hypervisor in self._pages("/os-hypervisors/detail", "hypervisors"):
            if hypervisor["hypervisor_type"] != "ironic":  # bare metal
                hosts.append(host := _host(hypervisor, self._options.address, region, zones))
                # Aggregates stand for storage, networks and tenants. A guest cannot change its CPU's model.
                member_of = frozenset(each["id"] for each in aggregates if host.host in each["hosts"])
                kinds[host.host] = member_of, (hypervisor["cpu_info"] or {}).get("model")
                alike[kinds[host.host]].add(host.host)
        vms = {}
        for server in self._pages("/servers/detail", "servers", all_tenants=True):
            if server["status"] == "UNKNOWN":
                raise InputError(f"{self._options.source}: a cell does not answer; run again when it is up.")
            if "OS-EXT-SRV-ATTR:host" not in server or "extra_specs" not in server["flavor"]:
                raise access.missing_privilege(self._options, _PRIVILEGE)
            if server["OS-EXT-SRV-ATTR:host"] in kinds:  # else it is shelved, not yet built, or bare metal
                vm = vms[server["id"]] = self._domains[server["OS-EXT-SRV-ATTR:instance_name"]] = _vm(server)
                vm.needs(alike[kinds[vm.host]])
        for group in self._pages("/os-server-groups", "server_groups", all_projects=True):
            policy, members = group["policies"][0], list(filter(None, map(vms.get, group["members"])))
            name = f"{group['name']} ({group['id']})"
            # A soft rule is kept where it holds today. It was too tight for the cloud where it does not.
            places = len({vm.host for vm in members})
            for vm in members if len(members) > 1 else ():
                if policy == "anti-affinity" or (policy == "soft-anti-affinity" and places == len(members)):
                    vm.anti_affinity.append(name)
                elif policy == "soft-affinity" and places == 1:
                    vm.affinity.append(name)
                elif policy == "affinity":
                    vm.tied_by = "Nova moves no member of an affinity group"
        progress(1)
        identity = f"{self._connection.compute.get_endpoint().split('/')[2]} {region}".strip()
        return Inventory(identity, hosts, list(vms.values()))

    def usage(self, since: Mapping[str, int], progress: Progress) -> Iterator[pd.DataFrame]:
        if self._options.data is None:
            self.notices.append(Notice("OpenStack keeps no history; name your Prometheus in --data."))
            return
        if not prometheus.is_url(self._options.data):
            raise InputError("--data must be the address of Prometheus, such as http://prometheus:9090.")
        progress(0)
        now = int(time.time())
        start = min(max([now - HISTORY_SECONDS, *since.values()]), now - 3600) // 3600 * 3600
        source: Json = {"data": self._options.data, "headers_file": self._options.headers_file}
        hourly, audit = load.load_hourly(
            DataOptions(**source, preset="libvirt", step_minutes=5, since=f"{np.datetime64(start, 's')}Z")
        )
        self.notices += [notice for notice in audit.notices if notice.cause == "missing_vms"]
        unique_ids = {domain: vm.unique_id for domain, vm in self._domains.items()}
        for batch in tidy.tidy_batches(hourly):
            rows = batch.select(["vm_id", "timestamp", "cpu_peak", "vcpus"]).to_pandas()
            rows["unique_id"] = rows.pop("vm_id").map(unique_ids)
            rows["seconds"] = rows.pop("timestamp").to_numpy("datetime64[s]").astype(np.int64)
            yield rows.dropna(subset="unique_id").assign(sample_minutes=5)
        silent = [self._domains[domain] for domain in self._domains.keys() - set(hourly.vm_ids)]
        running = [vm.vm_id for vm in silent if vm.state == "running"]
        self.notices += unread("the usage of these VMs, which Prometheus lacks", running)
        progress(1)


def _host(hypervisor: Json, cloud: str, region: str, zones: dict[str, str]) -> Host:
    """It is named as its compute service is, since a migration takes that name."""
    name, topology = hypervisor["service"]["host"], (hypervisor["cpu_info"] or {}).get("topology", {})
    threads = topology.get("threads") or 1
    state = "up" if hypervisor["status"] == "enabled" else "quarantine"
    return Host(
        name,
        cores=hypervisor["vcpus"] / threads,
        threads_per_core=threads,
        sockets=topology.get("sockets", 0) * topology.get("cells", 1) or None,
        memory_gb=hypervisor["memory_mb"] / 1024,
        cluster=region or cloud,
        zone=zones.get(name, ""),
        state=state if hypervisor["state"] == "up" else "down",
    )


def _vm(server: Json) -> Vm:
    flavor, status = server["flavor"], server["status"]
    specs = flavor["extra_specs"]
    ties = {
        f"its status is {status}": status not in ("ACTIVE", "PAUSED", "SHUTOFF"),
        "it is locked": server.get("locked"),
        "pinned CPUs": specs.get("hw:cpu_policy", "shared") != "shared",
        "hardware that its flavor asks for": any(map(_HARDWARE.fullmatch, specs)),
    }
    return Vm(
        server["name"] or server["id"],
        server["id"],
        server["OS-EXT-SRV-ATTR:host"],
        flavor["vcpus"],
        flavor["ram"] / 1024,
        _STATES.get(status, "running"),
        tied_by=next((tie for tie, holds in ties.items() if holds), ""),
        reserved_cores=flavor["vcpus"] if ties["pinned CPUs"] else None,
    )
