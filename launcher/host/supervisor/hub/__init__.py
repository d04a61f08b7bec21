"""The hub, which runs in the first host's supervisor, and every supervisor's connection to it."""
