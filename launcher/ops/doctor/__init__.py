"""Checking hosts before a job needs them: `doctor` and `test`."""
