"""From the user's hosts, VMs and telemetry to a plan's tables, findings and scripts (docs/plan.md)."""
