"""What a controller may ask of an agent: the call `sync.begin` is the function `begin` in `sync.py`."""
