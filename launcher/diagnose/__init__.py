"""Pure judgement: checks, root cause and hangs."""
