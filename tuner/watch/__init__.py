"""This package compares a production engine's metrics with what its study measured."""
