"""Reaching hosts: channels, bootstrap, fan-out and sync."""
