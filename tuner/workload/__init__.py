"""The user's traffic: reading prompts and traces, and turning them into timed requests."""
