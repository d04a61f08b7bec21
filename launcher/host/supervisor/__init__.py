"""The supervisor: a detached process for each host and run, which owns the ranks."""
