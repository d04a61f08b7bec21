"""The functions that a controller can call on a host, as in `agent.call(runs.view, job, host, run)`.

Each takes the agent's `Session` first. One that streams items takes `emit` second, and calls it with each item.
Arguments, items and results are decoded from the annotations, which Python 3.9 must be able to evaluate: write
`Optional[X]`, and do not use `from __future__ import annotations`. Controllers on every system import these modules.
"""
