"""For a cluster whose broken rules the greedy repair cannot mend: an exact attempt, or the true reason."""

import numpy as np

from protorail_jax.planner.consolidation import exact, ordering, rules
from protorail_jax.planner.consolidation.cluster import Cluster
from protorail_jax.planner.consolidation.layout import Layout

MOST_CHOICES = 5000  # of a unit and a host
TRIES = 4  # placements for which an order of moves is sought


def way_out(cluster: Cluster) -> Layout | str:
    """Few moves from today's placement to one that keeps every hard rule, or else a sentence on why not."""
    if lack := rules.lack_in_all(cluster):
        return lack
    today = Layout(cluster, cluster.vms.host)
    reasons, rivals = rules.misplaced(today), exact.rival_sets(cluster.groups, len(cluster.apart_groups))
    migrations = cluster.by_unit(1.0 * (cluster.vms.host[:, None] != np.arange(len(cluster.line))))
    rng, text = np.random.default_rng(0), "The search gave up; a placement that keeps every rule may exist."

    def reason(unit: int) -> str:
        return reasons.get(unit, "Makes room, so that every host keeps its limits")

    for attempt in range(TRIES):
        price = migrations * (1 + attempt * rng.random(migrations.shape))
        solved = exact.assignment(cluster.need, cluster.limit, cluster.allowed, rivals, price, MOST_CHOICES)
        if solved.host is None:
            return "No placement on these hosts keeps every rule." if solved.impossible else text
        if ordering.reach(layout := Layout(cluster, cluster.vms.host), solved.host, reason):
            return layout
        text = "A placement that keeps every rule exists, but the search found no order of moves to reach it."
    return text
