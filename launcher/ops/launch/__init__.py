"""Starting a job: `run`, `start`, `plan` and `join`."""
