"""The schema of a run's settings, and how recipes, presets and overrides compose into one validated `Config`."""
