"""Measures the finalists on any engine, and says what the measurements show."""
