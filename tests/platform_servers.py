"""Servers on loopback for the tests of `collect`: VMware's simulator, and a relay that can drop its line."""

import contextlib
import os
import select
import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
from pathlib import Path

import pandas as pd
import pytest

PASSWORD = "correct horse"
_GO_PATH = Path("/usr/share/gocode")


def certificate_in(folder):
    """A new one for 127.0.0.1, which signs itself. Its key lies beside it."""
    path = folder / "certificate.pem"
    key = [
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-keyout",
        path.with_suffix(".key"),
    ]
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", *key, *names, "-out", path], check=True, capture_output=True)
    return path


@contextlib.contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Relay(socketserver.ThreadingTCPServer):
    """Serves TLS in front of a port. The line dies at the first request that holds the bytes `cut_at`."""

    daemon_threads = True

    def __init__(self, port, certificate, *, to_tls=False):
        super().__init__(("127.0.0.1", 0), None)
        self.address, self.requests, self.cut_at = f"127.0.0.1:{self.server_address[1]}", bytearray(), None
        self._port, self._to_tls, self._tls = port, to_tls, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(certificate, certificate.with_suffix(".key"))

    def cut(self, at):
        self.requests, self.cut_at = bytearray(), at

    def finish_request(self, request, _):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            client = stack.enter_context(self._tls.wrap_socket(request, server_side=True))
            server = stack.enter_context(socket.create_connection(("127.0.0.1", self._port)))
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._to_tls:
                server = stack.enter_context(_unchecked_tls().wrap_socket(server))
            while data := (sender := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                if sender is client:
                    self.requests += data
                    if self.cut_at and self.cut_at in self.requests:
                        return
                (server if sender is client else client).sendall(data)


def _unchecked_tls():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = ssl.TLSVersion.TLSv1_2  # 1.3 sends tickets, which wake select() with no data
    return context


def built_simulator(folder):
    """Go keeps what it compiled, so only the first build is slow."""
    if not (shutil.which("go") and (_GO_PATH / "src/github.com/vmware/govmomi").is_dir()):
        pytest.skip("needs VMware's simulator (Debian: golang-go and golang-github-vmware-govmomi-dev)")
    source, program = Path(__file__).with_name("collect") / "vcsim.go", folder / "vcsim"
    environment = os.environ | {"GO111MODULE": "off", "GOPATH": str(_GO_PATH)}
    subprocess.run(["go", "build", "-o", program, source], check=True, env=environment)
    return program


@contextlib.contextmanager
def simulator(program, *flags):
    """Yields its HOST:PORT."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program, *flags], text=True, **pipes) as process:
        yield process.stdout.readline().strip()


@contextlib.contextmanager
def administered(address):
    """Yields the simulator's content, and a function that gives its objects of a type by name."""
    from pyVim.connect import Disconnect, SmartConnect

    service = SmartConnect(host=address, user="reader", pwd=PASSWORD, disableSslCertValidation=True)
    content = service.RetrieveContent()

    def named(kind):
        view = content.viewManager.CreateContainerView(content.rootFolder, [kind], True)
        return {each.name: each for each in view.view}

    yield content, named
    Disconnect(service)


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def tables_of(estate):
    """Its hosts and VMs as text, by name, and its usage."""
    hosts, vms = (
        pd.read_csv(estate / name, dtype=str, index_col=0).fillna("") for name in ("hosts.csv", "vms.csv")
    )
    return hosts, vms, pd.read_parquet(estate / "usage") if (estate / "usage").exists() else None
