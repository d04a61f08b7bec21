"""The hosts' side of the bridge."""
