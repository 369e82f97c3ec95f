"""This package runs the scheduler's steps on a device."""
