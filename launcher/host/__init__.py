"""Shipped to hosts. Python 3.9 and the standard library only."""
