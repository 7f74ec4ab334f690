"""What `recommend` computes: each VM's rate, its reason, and whether it is safe to apply."""
