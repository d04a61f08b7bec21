"""Each route translates its request into a `Completion`, and writes the answer in its own shape."""
