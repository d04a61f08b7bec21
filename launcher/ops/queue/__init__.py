"""Sharing the hosts: `--gpus`, `--wait`, `sweep`, `jobs` and `top`."""
