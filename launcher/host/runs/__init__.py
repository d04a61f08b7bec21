"""The run directory, the one thing that the agent and the supervisor share."""
