"""Working on the hosts directly: `exec` and `pull`."""
