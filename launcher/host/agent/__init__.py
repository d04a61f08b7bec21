"""The agent: it answers one controller's calls, and ends with that controller's connection."""
