"""Reaches what `ssh NAME` reaches: with Fabric and paramiko in the plain case, else with the system's ssh."""

from launcher.remote.ssh.dialer import Dialer

__all__ = ["Dialer"]
