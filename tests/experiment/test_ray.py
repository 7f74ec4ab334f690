"""Cells on a real Ray cluster, which runs on loopback for the length of these tests."""

import importlib.util
import sys
from pathlib import Path

import pytest

from protorail_jax.cli import main

pytestmark = pytest.mark.slow
LOCAL_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.fixture(scope="module")
def ray_address(tmp_path_factory):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs the extra `ray`")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOCAL_ONLY.items():
            patch.setenv(name, value)  # before the import, which reads them
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))  # Ray writes a token there
        from ray._private import node, ray_constants
        from ray.cluster_utils import Cluster

        assert not ray_constants.ENABLE_RAY_CLUSTER
        # Even with the dashboard and usage statistics off, this server probes cloud metadata addresses.
        patch.setattr(node.Node, "start_api_server", lambda *_, **__: None)
        head = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 10**8}
        head |= {"node_ip_address": "127.0.0.1", "include_dashboard": False, "no_monitor": True}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        yield cluster.address
        cluster.shutdown()


def test_a_cell_outlives_its_worker_and_equals_a_local_run(toy, ray_address):
    toy.order("middle", "die once")
    assert sorted(toy.run(f"--ray_address={ray_address}")) == ["high", "low", "middle", "middle"]
    assert toy.outputs() == toy.undisturbed()


def test_a_back_test_equals_a_local_one(tmp_path, ray_address):
    config = Path(__file__).resolve().parents[2] / "experiments" / "pressure.py"
    words = ["protorail", "experiment", f"--config={config}", "--policies=static", "--risk=0.1", "--quick"]
    words += ["--synthetic_vms=40", "--synthetic_days=6", "--host_cores=32", "--placement=repack"]
    for place, flags in (("here", []), ("ray", [f"--ray_address={ray_address}"])):
        main.main(main.parse([*words, f"--out={tmp_path / place}", *flags]))
    assert (tmp_path / "ray" / "results.csv").read_text() == (tmp_path / "here" / "results.csv").read_text()


def here_and_on_ray(folder, address, *words):
    for place, flags in (("here", []), ("ray", [f"--ray_address={address}"])):
        main.main(main.parse(["protorail", *words, f"--out={folder / place}", *flags]))
    tables = [path.name for path in (folder / "here").iterdir() if path.suffix in (".csv", ".parquet")]
    assert len(tables) >= 3
    for name in tables:
        assert (folder / "ray" / name).read_bytes() == (folder / "here" / name).read_bytes(), name


OWN_POLICY = """
import os
from protorail_jax.policy import Forecast, Policy

class Half(Policy):
    def forecast(self, state, fleet, hours, task):
        with open({log!r}, "a") as log:
            print(os.getpid(), file=log)
        return Forecast(0.0, {rate})
"""


def backtest_words(folder, rate):
    (folder / "own.py").write_text(OWN_POLICY.format(log=str(folder / "pids"), rate=rate))
    sizes = ["--synthetic_vms=140", "--synthetic_days=6", "--max_cluster_vms=70", "--seeds=1"]
    return ["backtest", *sizes, f"--policies={folder / 'own.py'}:Half"]


def test_the_clusters_of_a_back_test_are_spread_with_a_users_policy(tmp_path, ray_address):
    here_and_on_ray(tmp_path, ray_address, *backtest_words(tmp_path, "0.5"))
    assert len(set((tmp_path / "pids").read_text().split())) > 1


def test_a_workers_complaint_reaches_the_user_as_it_is(tmp_path, ray_address, capsys):
    words = [*backtest_words(tmp_path, "float('nan')"), f"--out={tmp_path / 'out'}"]
    with pytest.raises(SystemExit, match="2"):
        main.main(main.parse(["protorail", *words, f"--ray_address={ray_address}"]))
    message = capsys.readouterr().err
    assert "not numbers" in message and "Traceback" not in message


def test_a_plan_equals_a_local_one(tmp_path, ray_address):
    here_and_on_ray(tmp_path, ray_address, "plan", "--synthetic_vms=60", "--synthetic_days=15")
    assert (tmp_path / "ray" / "plan.json").read_text() == (tmp_path / "here" / "plan.json").read_text()


def test_a_cell_that_kills_every_worker_fails_alone(toy, ray_address, monkeypatch):
    monkeypatch.setattr("protorail_jax.experiment.ray_cluster.RETRIES", 0)
    toy.order("high", "die")
    with pytest.raises(SystemExit, match="failed: high"):
        toy.run(f"--ray_address={ray_address}")
    toy.order("high", "")
    assert toy.run() == ["high"]


def test_without_the_extra_the_message_names_it(toy, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SystemExit):
        toy.run("--ray_address=127.0.0.1:6379")
    assert "[ray]" in capsys.readouterr().err
