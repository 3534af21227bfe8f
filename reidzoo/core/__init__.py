"""The contracts that all other packages share: samples, batches, models, loss terms, registries and errors."""
