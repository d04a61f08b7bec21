"""Rigs and helpers that tests share."""
