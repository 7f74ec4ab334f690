"""From today's placement on named hosts to the moves to make (docs/plan.md).

The scenarios, the cost and the risk are the planner's. The search around them is NumPy, since its rules and
explanations differ with each cluster and would be compiled anew for each. U counts units: a unit is a VM,
or the VMs that affinity ties together. R counts a host's hard limits: memory, and reservations.
"""
