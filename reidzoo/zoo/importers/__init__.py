"""Convert other projects' checkpoints to reidzoo's models.

An importer takes a state dict, and returns `Weights` with renamed keys, or None if it does not recognize the keys.
"""
