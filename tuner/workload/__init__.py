"""This package reads the user's prompts and traces, and turns them into timed requests."""
