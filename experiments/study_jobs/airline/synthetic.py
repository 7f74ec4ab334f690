"""A synthetic panel, for runs without data: 16 carriers of the four kinds in the paper's Figure 5b."""

import dataclasses

import numpy as np

from .panel import FIRST_PANDEMIC_QUARTER, Panel, Report, make_panel

KINDS = ("steady", "rising", "seasonal", "falling")


def synthetic_panel(carriers: int = 16, years: int = 16, seed: int = 0) -> Panel:
    """Ends with 2021. Every fifth carrier starts late, and demand collapses in 2020 Q2."""
    random = np.random.default_rng(seed)
    quarters = np.arange(4 * (2022 - years), 4 * 2022)
    age = np.linspace(-1, 1, len(quarters))
    season = np.cos(np.pi / 2 * quarters)
    since_collapse = quarters - FIRST_PANDEMIC_QUARTER - 1
    collapse = np.where(since_collapse >= 0, -2 * 0.7 ** np.maximum(since_collapse, 0), 0)
    shapes = {"steady": 0 * age, "rising": age, "seasonal": 0.7 * season, "falling": -age}
    reports = []
    for index in range(carriers):
        kind = KINDS[index % len(KINDS)]
        size, level = random.normal([np.log(6e6), np.log(8e-4)], [0.8, 0.5])
        noise = random.normal(0, [[0.03], [0.2]], (2, len(quarters)))
        boardings = np.exp(size + 0.2 * age - 0.08 * season + collapse + noise[0]).astype(int)
        denied = random.poisson(boardings * np.exp(level + shapes[kind] + collapse + noise[1]))
        involuntary = random.binomial(denied, 0.07)
        rows = np.stack([quarters, boardings, denied - involuntary, involuntary], axis=1).tolist()
        name = f"synthetic {kind} {index // len(KINDS) + 1}"
        reports += [Report(name, *row) for row in rows][len(quarters) // 3 if index % 5 == 4 else 0 :]
    return dataclasses.replace(make_panel("Synthetic panel", reports), synthetic=True)
