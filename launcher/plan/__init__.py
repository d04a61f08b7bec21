"""Pure planning: a hosts file and surveyed facts become ranks, addresses and environments."""
