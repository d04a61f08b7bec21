"""First steps: `init` and `demo`."""
