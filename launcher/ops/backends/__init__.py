"""The two places where a job can run: SSH hosts and Kubernetes."""
