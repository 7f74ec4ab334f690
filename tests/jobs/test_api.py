"""The public names, and what only the Python API can do."""

import subprocess
import sys

import numpy as np
import pytest

import protorail_jax as pr

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_importing_the_package_is_light_and_every_name_resolves():
    check = "import sys, protorail_jax; assert not {'jax', 'numpy', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
    assert all(callable(getattr(pr, name)) for name in pr.__all__)


def test_ingest_takes_a_frame_and_the_commands_flags(table):
    theirs = table[["vm_id", "timestamp"]].assign(load=100 * table["cpu_peak"])
    tidy = pr.ingest(theirs, columns="cpu_peak=load", cpu_unit="percent", default_vcpus=2)
    np.testing.assert_allclose(tidy["cpu_peak"], table["cpu_peak"], rtol=1e-6)
    with pytest.raises(pr.InputError, match="Did you mean default_vcpus"):
        pr.ingest(theirs, default_cpus=2)


class Half(pr.Policy):
    @property
    def caution_range(self):
        return 1.0, 1.5

    def forecast(self, state, fleet, hours, task):
        return pr.Forecast(base=0.5, margin=0.0)


def test_a_policy_of_ones_own_is_backtested_beside_the_named_ones(table):
    site = {"placement": "repack", "host_cores": 16, "seeds": 1}
    results = pr.backtest(table, own={"half": Half()}, policies=["none"], **site).set_index("policy")
    test = table[table["timestamp"] >= np.sort(table["timestamp"].unique())[-48]]
    assert results["saved_cores"].to_dict() == pytest.approx(
        {"half": test["vcpus"].sum() / 48 / 2, "none": 0}
    )
