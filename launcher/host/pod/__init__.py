"""A pod's first process: the ordinary supervisor, with a plan that the pod makes for itself."""
