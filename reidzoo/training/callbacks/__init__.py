"""Callbacks: the protocol (`base`), its argument (`state`), and the loggers that implement it."""
