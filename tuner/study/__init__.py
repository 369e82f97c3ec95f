"""One `tuner run`, on any engine: its phases, what it reuses, and the result that it leaves."""
