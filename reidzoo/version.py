"""The package version, in a module that any layer can import."""

__version__ = "0.6.0"
