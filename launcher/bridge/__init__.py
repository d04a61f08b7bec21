"""The ranks' side of the bridge: a process group that needs one port on each host, and no Gloo between islands.

It runs in the user's Python, which may have a package of its own named `launcher`. So it is loaded under another
name, its imports are relative, and it uses only torch and Python 3.9's standard library.
"""
