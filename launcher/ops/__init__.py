"""The verbs: they return values and report events, and never print."""
