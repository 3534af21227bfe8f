"""Building models, and storing, importing and publishing their weights."""
