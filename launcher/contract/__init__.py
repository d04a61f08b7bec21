"""What the controller and the hosts share. Shipped: Python 3.9 and the standard library only.

Records are named tuples because importing dataclasses would slow every agent's and supervisor's start.
"""
