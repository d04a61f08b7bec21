"""The same job on Kubernetes."""
