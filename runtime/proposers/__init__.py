"""Proposers are the sources of draft tokens. They plan on the host, and import no torch."""
