"""This package searches the configs by replay, and picks the few that are worth measuring."""
