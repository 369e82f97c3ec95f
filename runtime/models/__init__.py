"""This package finds, checks, loads and runs models of the Llama family."""
