"""Receiving files block by block, from a controller or from another host."""
