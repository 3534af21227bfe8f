"""Feature extraction, model evaluation, export and tracker adapters. Importing it does not load torch."""
