"""Searchable galleries, their storage, and match thresholds."""
