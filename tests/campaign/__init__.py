"""A seeded fault campaign on namespace hosts. See docs/failures.md."""
