"""Reads a vCenter, a Proxmox cluster or an OpenStack cloud into an estate folder (docs/collect.md).

Each platform's module has `connected(options)`, a context manager that yields a `records.Platform`. The
modules import their client libraries, which are extras, so nothing imports them before they are needed.
"""
