"""This package measures the finalists on any engine, and says what the measurements show."""
