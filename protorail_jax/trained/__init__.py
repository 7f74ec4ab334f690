"""A trained model: what it holds, its checkpoint and its export."""
