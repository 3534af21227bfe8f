"""From table rows to batches: decoding, caching, sampling and augmentation."""
