"""Standing advice: its table, and the VMs that each row names. `core.votes` has what a vote does."""
