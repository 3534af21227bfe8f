"""Sweeps: planning a set of training or evaluation runs, reusing those that exist, and running the rest."""
