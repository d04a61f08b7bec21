"""Keeping a job's `shared` paths the same on every host. docs/checkpoints.md describes the rules."""
