"""The plan's page in a browser."""

import html
import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from estates import HOSTILE, telemetry

import protorail_jax as pr

DRIVER = """<meta charset="utf-8"><iframe src="report.html" width="400"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  all("details").forEach((each) => (each.open = true));
  document.querySelector("pre").textContent = JSON.stringify({
    cut: all("html, .card").filter((box) => box.scrollWidth > box.clientWidth).length,
    outside: all("script, [src], a:not([href^='#'])").length,
    moves: all("#moves tbody th").map((cell) => cell.textContent),
    headline: all("h1")[0].textContent,
  });
};</script>"""


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on the PATH")
def test_the_page_fits_a_phone_and_names_stay_text(tmp_path):
    names = [f"<img src=x>esx-{index}.a-long-name-of-a-data-centre.example.org" for index in range(3)]
    hosts = pd.DataFrame({"host": names, "cores": 16, "memory_gb": 64, "cluster": "<script>"})
    vms = pd.DataFrame({"vm_id": HOSTILE, "vcpus": 2, "memory_gb": 4, "host": names[::-1]})
    data = telemetry(vms, np.full((3, 168), 0.1))
    plan = pr.plan(data, inventory=vms, hosts=hosts, host_types=hosts[:1], spare_hosts=1, out=tmp_path)
    assert "'=a*" in (tmp_path / "moves.csv").read_text(encoding="utf-8")

    (tmp_path / "driver.html").write_text(DRIVER)
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--no-first-run",
    ]
    flags += [
        "--disable-component-update",
        "--allow-file-access-from-files",
        f"--user-data-dir={tmp_path}/profile",
    ]
    command = ["chromium", *flags, "--dump-dom", (tmp_path / "driver.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, timeout=180).stdout.decode()
    seen = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", shown, re.DOTALL)[1]))
    assert seen == {
        "cut": 0,
        "outside": 0,
        "moves": [f"1. {HOSTILE[2]}"],
        "headline": plan.summary["headline"],
    }
