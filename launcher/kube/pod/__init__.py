"""Shipped to pods, where it runs torchrun. Python 3.9 and the standard library only."""
