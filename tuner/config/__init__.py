"""This package reads and checks the study file."""
