"""Serves the real Keystone or the real Nova API on SQLite. Debian's Python runs it, since it has them.

    python3 openstack_service.py keystone|nova FOLDER SOCKET_FD KEYSTONE_URL NOVA_URL

FOLDER holds cloud.json, the hosts and servers to put in Nova's database. There is no
compute service and no Neutron, whose list of security groups is the one thing replaced.
"""

import json
import os
import socket
import sys
import wsgiref.simple_server
from pathlib import Path
from unittest import mock

service, folder, descriptor, keystone_url, nova_url = sys.argv[1:]
del sys.argv[1:]
PASSWORD = "correct horse"


def configured(text):
    path = Path(folder, f"{service}.conf")
    path.write_text("\n".join(line.strip() for line in text.splitlines()))
    return [str(path)]


def keystone_application():
    from keystone.cmd import bootstrap
    from keystone.common import fernet_utils, provider_api
    from keystone.common.sql import upgrades
    from keystone.server.flask import core

    keys = f"{folder}/keys"
    config = configured(f"""[database]
        connection = sqlite:///{folder}/keystone.db
        sqlite_synchronous = false
        [identity]
        password_hash_rounds = 4
        [fernet_tokens]
        key_repository = {keys}
        [fernet_receipts]
        key_repository = {keys}""")
    tokens = fernet_utils.FernetUtils(keys, 3, "fernet_tokens")
    tokens.create_key_directory()
    tokens.initialize_key_repository()
    application = core.initialize_application("public", config_files=config)
    upgrades.offline_sync_database_to_version()
    with mock.patch("keystone.server.backends.load_backends"):  # they are loaded
        first = bootstrap.Bootstrapper()
    first.admin_username = first.project_name = first.admin_role_name = "admin"
    first.admin_password, first.service_name, first.region_id = PASSWORD, "keystone", "east"
    first.public_url = first.internal_url = keystone_url
    first.bootstrap()
    apis = provider_api.ProviderAPIs
    apis.catalog_api.create_service("nova", {"id": "nova", "type": "compute", "enabled": True})
    endpoint = {"id": "nova", "service_id": "nova", "interface": "public", "region_id": "east"}
    apis.catalog_api.create_endpoint("nova", endpoint | {"url": nova_url, "enabled": True})
    for name, role in (("guest", first.reader_role_id), ("reader", first.admin_role_id)):
        user = {"name": name, "password": PASSWORD, "domain_id": "default", "enabled": True}
        user_id = apis.identity_api.create_user(user)["id"]
        apis.assignment_api.add_role_to_user_and_project(user_id, first.project_id, role)
    only_reads = {"id": "reads", "service": "compute", "method": "GET", "path": "/**"}
    credential = {"id": "protorail", "name": "protorail", "secret": PASSWORD, "access_rules": [only_reads]}
    owner = {"user_id": user_id, "project_id": first.project_id, "roles": [{"id": role}]}
    apis.application_credential_api.create_application_credential(credential | owner)
    return application


def nova_application():
    os.environ["OS_NOVA_DISABLE_EVENTLET_PATCHING"] = "1"
    from keystonemiddleware import auth_token
    from nova import config, objects

    objects.register_all()
    from nova.api import auth
    from nova.api.openstack import FaultWrapper
    from nova.api.openstack.compute import APIRouterV21
    from nova.api.openstack.urlmap import URLMap
    from nova.db import migration

    settings = configured(f"""[DEFAULT]
        transport_url = fake:/
        service_down_time = 3600
        [api]
        max_limit = 3
        compute_link_prefix = {nova_url.removesuffix("/v2.1")}
        [database]
        connection = sqlite:///{folder}/cell.db
        sqlite_synchronous = false
        [api_database]
        connection = sqlite:///{folder}/api.db
        sqlite_synchronous = false
        [keystone_authtoken]
        service_type = compute
        auth_type = password
        auth_url = {keystone_url}
        www_authenticate_uri = {keystone_url}
        cafile = {folder}/certificate.pem
        username = admin
        password = {PASSWORD}
        project_name = admin
        user_domain_id = default
        project_domain_id = default""")
    config.parse_args(["nova"], default_config_files=settings)
    migration.db_sync(database="api")
    migration.db_sync(database="main")
    fill_nova(json.loads(Path(folder, "cloud.json").read_text()))
    mock.patch(
        "nova.network.security_group_api.get_instances_security_groups_bindings", lambda *_: {}
    ).start()
    application = URLMap()
    application["/v2.1"] = FaultWrapper(auth_token.AuthProtocol(auth.NovaKeystoneContext(APIRouterV21()), {}))
    return application


def fill_nova(cloud):
    from nova import context, objects
    from nova.network import model

    admin = context.get_admin_context()

    def made(kind, **fields):
        (record := kind(admin, **fields)).create()
        return record

    place = {"transport_url": "fake:/", "database_connection": f"sqlite:///{folder}/cell.db"}
    cell = made(objects.CellMapping, uuid="11111111-1111-4111-8111-111111111111", name="cell1", **place)
    for name, fields in cloud["hosts"].items():
        made(objects.HostMapping, host=name, cell_mapping=cell)
        made(objects.Service, host=name, binary="nova-compute", topic="compute", report_count=0, **fields)
        topology = {"cells": 2, "sockets": 1, "cores": 8, "threads": 2}
        made(
            objects.ComputeNode,
            **dict.fromkeys(("vcpus_used", "memory_mb_used", "local_gb", "local_gb_used"), 0),
            host=name,
            hypervisor_hostname=f"{name}.cloud.example",
            hypervisor_type="QEMU",
            hypervisor_version=7002000,
            vcpus=32,
            memory_mb=262144,
            cpu_info=json.dumps({"model": "Icelake-Server", "topology": topology}),
        )
    for name, (metadata, hosts) in cloud["aggregates"].items():
        aggregate = made(objects.Aggregate, name=name, metadata=metadata)
        for host in hosts:
            aggregate.add_host(host)
    owner = {"project_id": "shop", "user_id": "someone"}
    for uuid, (name, host, state, specs) in cloud["servers"].items():
        sizes = {"vcpus": 4, "memory_mb": 8192, "root_gb": 20, "ephemeral_gb": 0, "swap": 0}
        flavor = objects.Flavor(id=1, flavorid="4", name="m4", extra_specs=specs, **sizes)
        fields = {"display_name": name, "host": host, "vm_state": state, "flavor": flavor}
        no_ports = objects.InstanceInfoCache(network_info=model.NetworkInfo())
        made(objects.Instance, uuid=uuid, info_cache=no_ports, **fields, **owner)
        made(objects.InstanceMapping, instance_uuid=uuid, cell_mapping=cell, **owner)
    for name, (policy, members) in cloud["groups"].items():
        made(objects.InstanceGroup, name=name, policy=policy, members=members, **owner)


application = {"keystone": keystone_application, "nova": nova_application}[service]()


def behind_tls(environment, respond):
    return application(environment | {"wsgi.url_scheme": "https"}, respond)


server = wsgiref.simple_server.WSGIServer(("", 0), wsgiref.simple_server.WSGIRequestHandler, False)
server.socket, server.server_name, server.server_port = socket.socket(fileno=int(descriptor)), "127.0.0.1", 0
server.setup_environ()
server.set_app(behind_tls)
print("ready", flush=True)
server.serve_forever()
