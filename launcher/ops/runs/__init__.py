"""Looking at runs and ending them: `status`, `logs`, `runs`, `stacks` and `stop`."""
