"""A seeded fault campaign on namespace hosts. See docs/testing.md."""
