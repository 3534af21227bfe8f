"""Backends run a model: `base` defines the interface, and `selection.select_backend` selects the implementation."""
