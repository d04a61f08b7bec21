"""Launching the built-in server."""
