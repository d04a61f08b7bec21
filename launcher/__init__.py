"""Make any machines that you can reach by ssh one PyTorch cluster."""

__version__ = "0.1.0"
