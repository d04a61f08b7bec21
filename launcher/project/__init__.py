"""The project on the controller: which files belong to it, and what its script needs."""
