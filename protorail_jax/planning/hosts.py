"""The user's hosts as a checked table: their sizes, speeds, state and borders."""

import numpy as np
import pandas as pd

from protorail_jax.core import names as spelling
from protorail_jax.core.errors import InputError
from protorail_jax.planning.text_table import GIB, TextTable, parts
from protorail_jax.telemetry.inventory import read_hosts
from protorail_jax.telemetry.sheets import key

PRICES = ("cost_per_year", "watts_idle", "watts_full")
BORDERS = {  # from the widest, each with its headers
    "server": ("server", "vi_sdk_server", "vcenter", "vcenter_server", "vcenter_name"),
    "datacenter": ("datacenter", "datacentre", "site"),
    "cluster": ("cluster",),
    "zone": ("zone", "availability_zone", "az"),
}
MOST_CORES, MOST_MEMORY_GB = 2048, 32_768
MOST_SPEED_RATIO = 10  # between two hosts of one table

_STATE_HEADERS = (
    "state",
    "status",
    "connection_state",
    "power_state",
    "host_state",
    "host_status",
    "ha_state",
    "connection",
)
_STATE_WORDS = {  # the gravest first
    "down": "down disconnected notresponding offline notready unreachable failed poweredoff off standby "
    "unknown fence gone",
    "maintenance": "maintenance inmaintenance drain draining drained cordoned readyschedulingdisabled",
    "quarantine": "quarantine quarantined disabled",
    "up": "up connected online enabled ready active running on poweredon ok healthy inservice",
}
_STATE_OF = {word: state for state, words in _STATE_WORDS.items() for word in words.split()} | {"": "up"}
_LOOKS = {  # of a column that is refused, unless it is read
    "maintenance": "maint|drain|cordon",
    "state, with words such as up or down": "quarant|schedulable|forced_?down"
    r"|^(is_?)?((en|dis)abled|o(n|ff)line|available|down|up"
    r"|powered(_?o(n|ff))?|connected|in_?service|active|ready)$",
    "reserved_cores or reserved_memory_gb": "reserv",
}
_LOOKS_IF_ABSENT = {
    "state": "stat(e|us)|health",
    "threads_per_core": r"thread|logical|(^|_)(ht|smt)($|_)",
    "core_mhz": r"[mg]hz|^(cpu|core|clock)_?(speed|freq)|^freq|^clock",
    "cluster": "cluster",
    "datacenter": r"data_?cent|^(dc|region|location)$",
    "zone": r"(?<!time)(?<!time_)zone",
    "groups": r"host_?group|aggregate",
}
_LOOKS_LIKE_BORDER = r"vcenter|(^|_)site|region|data_?cent|^parent$|pool$"
_OUT_OF_SERVICE = r"(entering|in|under)?(maint|drain|cordon|fenc|decommission|retir|quarantin)[a-z]*"


def _sizes(table: TextTable, source: str, is_down: np.ndarray) -> dict[str, pd.Series]:
    hyperthreading = table.flag("hyperthreading", "hyperthreading_active", "ht", "smt")
    sizes = {
        "cores": table.number("cores", units={"cores": 1}, most=MOST_CORES),
        "memory_gb": table.large_number("memory_gb", units=GIB, most=MOST_MEMORY_GB),
        "threads_per_core": table.number("threads_per_core", most=8).fillna(1.0 + hyperthreading),
    }
    for name, values in sizes.items():
        if values.isna().all() and not table.headers(name):
            raise InputError(f"{source} has no column {name}; add it.")
        # A platform may not know the size of a host that is down, and the plan needs none.
        sizes[name] = values = values.mask(is_down & ~(values >= 1), values[values >= 1].min())
        table.refuse(name, ~(values >= 1), "must be a number, at least 1.")
    counted = table.number("sockets") * table.number("cores_per_socket")
    table.refuse("cores", (counted > 0) & (counted != sizes["cores"]), "is not sockets × cores_per_socket.")
    reserved = {
        "reserved_cores": table.number("reserved_cores").fillna(0),
        "reserved_memory_gb": table.number("reserved_memory_gb", units=GIB).fillna(0),
    }
    totals = sizes["cores"] * sizes["threads_per_core"], sizes["memory_gb"]
    for (name, values), total in zip(reserved.items(), totals, strict=True):
        table.refuse(name, values >= total, "leaves nothing of the host; correct it.")
    return sizes | reserved


def _speeds(table: TextTable) -> dict[str, pd.Series]:
    mhz = table.number("core_mhz", "mhz", units={"mhz": 1, "ghz": 1000}, most=20_000)
    mhz = mhz.fillna(1000 * table.number("core_ghz", "ghz", "cpu_ghz", units={"ghz": 1}, most=20))
    table.refuse("core_mhz", (mhz < 100) & (mhz > 0), "is too slow for MHz; write 2600 for 2.6 GHz.")
    speed = table.number("speed", units={"mhz": 1, "ghz": 1000})
    if speed.notna().any():
        table.refuse("speed", speed == 0, "must be above 0.")
        table.refuse(
            "speed",
            speed.fillna(1) * MOST_SPEED_RATIO < speed.fillna(1).max(),
            "is far below that of another host, where an empty cell is 1. Give all in one unit.",
        )
    return {"core_mhz": mhz.where(mhz > 0), "speed": speed}


def _states(table: TextTable) -> pd.Series:
    """Each host's gravest, of all columns that give one."""
    said = [
        np.where(table.flag("maintenance", "in_maintenance_mode"), "maintenance", "up"),
        np.where(table.flag("quarantine", "quarantined", "in_quarantine_mode"), "quarantine", "up"),
    ]
    for header in table.headers(*_STATE_HEADERS):
        said.append(states := table.text(header).map(key).map(_STATE_OF))
        table.refuse(header, states.isna(), f"is no state of a host; use one of {', '.join(_STATE_WORDS)}.")
    return np.select(
        [(np.array(said) == state).any(axis=0) for state in _STATE_WORDS], list(_STATE_WORDS), "up"
    )


def _refuse_unread(table: TextTable, hosts: pd.DataFrame, has: dict[str, bool]) -> None:
    table.refuse_unread(_LOOKS | {ours: looks for ours, looks in _LOOKS_IF_ABSENT.items() if not has[ours]})
    of_state = table.unread(f"{_LOOKS_IF_ABSENT['state']}|^(power|mode)$")  # beside the column that is read
    seconds = [header for names in BORDERS.values() for header in table.headers(*names)[1:]]
    of_borders = [*seconds, *table.unread(_LOOKS_LIKE_BORDER)]
    for header in [*seconds, *table.unread("")]:
        words = table.text(header).map(key).astype(str)
        is_out = words.str.fullmatch(_OUT_OF_SERVICE) & (words != "maintainer")
        if header in of_state:
            is_out |= words.map(_STATE_OF).fillna("up").ne("up") & (words != "unknown")
        problem = "is not read. Put it in the column state, or remove this column."
        table.refuse(header, is_out & (hosts["state"] == "up"), problem)
        if header in of_borders:
            firsts = words.groupby([hosts[name].fillna("") for name in BORDERS]).transform("first")
            problem = (
                f"is not read, but divides a cluster. Put it in one of {', '.join(BORDERS)}, or remove it."
            )
            table.refuse(header, (words != firsts) & (hosts["cluster"] != ""), problem)


def _as_given(texts: pd.DataFrame) -> pd.DataFrame:
    """A plan's own hosts.csv has no name for its one cluster, and names a host that is alone as a cluster."""
    texts = texts.drop(columns=["role", "peak_vms", "peak_vms_after"], errors="ignore")
    if "cluster" not in texts or not texts["cluster"].any():
        return texts.drop(columns="cluster", errors="ignore")
    alone = ~texts["cluster"].duplicated(keep=False) & (
        texts["cluster"].str.removesuffix("/alone") == texts.index
    )
    return texts.assign(cluster=texts["cluster"].mask(alone, ""))


def hosts_of(path: str, flag: str, decimal: str | None) -> pd.DataFrame:
    """By host: the columns of --hosts. What is not given is NaN, or None for a border."""
    texts = read_hosts(path, flag, decimal).set_index("host")
    for twice in [*texts.index[texts.index.duplicated()], *spelling.repeated(texts.index)]:
        raise InputError(f"{path} lists the host {twice!r} twice; keep one.")
    texts = _as_given(texts) if "risk_after" in texts else texts
    table = TextTable(texts, path, "host", decimal)
    currency, price = table.without_currency("cost_per_year"), pd.Series(np.nan, texts.index)
    if flag == "host_types":  # what today's hosts were bought for decides nothing
        currency, price = table.without_currency("price", currency), table.large_number("price", most=1e12)
    states = _states(table)
    hosts = pd.DataFrame(
        {
            **_sizes(table, path, states == "down"),
            **_speeds(table),
            "memory_tier_gb": table.large_number(
                "memory_tier_gb", "swap_gb", units=GIB, most=4 * MOST_MEMORY_GB
            ).fillna(0),
            "state": states,
            **{
                name: table.text(*names) if table.headers(*names) else None for name, names in BORDERS.items()
            },
            "groups": table.text("groups", "host_groups").map(parts),
            "cpu_usage_percent": table.number("cpu_usage_percent", "cpu_usage", units={"%": 1}),
            "own_vm_count": table.number("running_vms", "vms", "vm_count", "num_vms"),
            "sockets": table.number("sockets", most=64),
            "currency": currency,
            "price": price,
            "cost_per_year": table.large_number("cost_per_year", most=1e12),
            **{name: table.large_number(name, units={"w": 1}, most=50_000) for name in PRICES[1:]},
        }
    )
    has = {name: bool(table.headers(*names)) for name, names in BORDERS.items()} | {
        "state": bool(table.headers("maintenance", *_STATE_HEADERS)),
        "threads_per_core": bool(table.headers("threads_per_core", "hyperthreading_active")),
        "core_mhz": hosts[["core_mhz", "speed"]].notna().any(axis=None),
        "groups": bool(table.headers("groups")),
    }
    _refuse_unread(table, hosts, has)
    return hosts


def hosts_like(names: list[str], cores: np.ndarray | float, memory_gb: np.ndarray | float) -> pd.DataFrame:
    """A table as from `hosts_of`, of hosts that the user did not give."""
    sizes = {"cores": cores, "memory_gb": memory_gb, "threads_per_core": 1.0}
    sizes |= dict.fromkeys(("reserved_cores", "reserved_memory_gb", "memory_tier_gb"), 0.0)
    rest = {"state": "up", "currency": "", "groups": [()] * len(names)}
    unknown = dict.fromkeys(
        ("core_mhz", "speed", "cpu_usage_percent", "own_vm_count", "sockets", "price", *PRICES), np.nan
    ) | dict.fromkeys(BORDERS)
    return pd.DataFrame(sizes | rest | unknown, pd.Index(names, dtype=str, name="host"))
