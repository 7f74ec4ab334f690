"""What a real server does not do on demand: fail, throttle, redirect, warn and ask for credentials."""

import http.server
import json
import threading
import urllib.parse

import pytest
from prometheus_server import START, span

from protorail_jax.core.errors import InputError
from protorail_jax.telemetry.load import load
from protorail_jax.telemetry.options import DataOptions

ANSWER = {
    "status": "success",
    "data": {"result": [{"metric": {"vm": "a"}, "values": [[START + 3600, "0.5"]]}]},
}


@pytest.fixture
def mock():
    """A server that gives its `replies` in turn, and the last for ever."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self)
            status, headers, body = server.replies.pop(0) if len(server.replies) > 1 else server.replies[0]
            if status is None:
                return
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.replies = [], [(200, {}, ANSWER)]
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    return waits


def read(url, hours=1, **flags):
    return load(
        DataOptions(
            data=url,
            cpu_query="x",
            cpu_unit="share",
            default_vcpus=1,
            step_minutes=60,
            **span(hours),
            **flags,
        )
    )


def test_headers_and_a_path_prefix_are_sent_and_warnings_shown(mock, tmp_path):
    (tmp_path / "headers").write_text("# tenant\nAuthorization: Bearer s3cret\nX-Scope-OrgID: team\n")
    mock.replies = [(200, {}, ANSWER | {"warnings": ["partial \x1b[2Jresponse"]})]
    trace, audit = read(f"{mock.url}/prometheus/", headers_file=str(tmp_path / "headers"))
    (request,) = mock.requests
    assert request.path.startswith("/prometheus/api/v1/query_range?")
    assert (request.headers["Authorization"], request.headers["X-Scope-OrgID"]) == ("Bearer s3cret", "team")
    assert "partial \\x1b[2Jresponse" in audit.warnings[0]
    assert "s3cret" not in str(audit.as_dict()) + trace.source


def test_requests_cover_each_hour_once_a_day_at_a_time(mock):
    read(mock.url, hours=50)
    queries = [dict(urllib.parse.parse_qsl(request.path.partition("?")[2])) for request in mock.requests]
    hours = [[(int(query[end]) - START) / 3600 for end in ("start", "end")] for query in queries]
    assert hours == [[1, 24], [25, 48], [49, 50]]


def test_passing_faults_are_retried_as_the_server_asks(mock, waits):
    mock.replies[:0] = [(429, {"Retry-After": "7"}, {}), (None, {}, {}), (502, {"Retry-After": "9999"}, {})]
    assert read(mock.url)[0].fleet.cpu.tolist() == [[0.5]]
    assert waits[:3] == [7, 2, 60]


@pytest.mark.parametrize(
    ("reply", "message", "requests"),
    [
        ((503, {}, {}), "keeps answering HTTP 503 after 4 tries", 4),
        ((None, {}, {}), "cannot be reached", 4),
        ((503, {}, {"errorType": "timeout", "error": "query timed out"}), "--selector", 1),
        ((504, {}, "a gateway's page"), "gives up on the query.*--selector", 1),
        ((200, {}, ANSWER | {"isPartial": True}), "a partial answer", 1),
        ((401, {}, {}), "--headers_file", 1),
        ((302, {"Location": "/login"}, {}), "redirects", 1),
        ((200, {}, "a page"), "does not answer as Prometheus does", 1),
        ((200, {}, {"status": "success", "data": 1}), "does not answer as Prometheus does", 1),
    ],
)
def test_lasting_faults_end_in_a_message(mock, reply, message, requests):
    mock.replies = [reply]
    with pytest.raises(InputError, match=message):
        read(mock.url)
    assert len(mock.requests) == requests


def test_a_gateways_time_out_halves_the_range_and_partial_answers_are_forbidden(mock):
    mock.replies.insert(0, (504, {}, {}))
    read(mock.url, hours=24)
    queries = [dict(urllib.parse.parse_qsl(request.path.partition("?")[2])) for request in mock.requests]
    assert [(int(query["end"]) - START) / 3600 for query in queries] == [24, 12, 24]
    assert {(query["deny_partial_response"], query["partial_response"]) for query in queries} == {
        ("1", "false")
    }


def test_no_message_repeats_a_credential(mock, tmp_path):
    (tmp_path / "headers").write_text("Bearer s3cret\n")
    for url, headers_file in (
        (mock.url.replace("//", "//me:s3cret@"), None),
        (f"{mock.url}?token=s3cret", None),
        (mock.url, str(tmp_path / "headers")),
    ):
        with pytest.raises(InputError, match="header") as error:
            read(url, headers_file=headers_file)
        assert "s3cret" not in str(error.value)
    assert not mock.requests
