"""What the supervisors of a queued run, or of a sweep, do until they have GPUs."""
