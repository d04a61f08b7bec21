"""Using a running job's HTTP API: `test`, `chat` and `forward`."""
