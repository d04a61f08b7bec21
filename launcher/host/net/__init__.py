"""Sockets, and probes between hosts."""
