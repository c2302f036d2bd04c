"""The release's version; setup.cfg reads it from here."""

__version__ = "0.2.0"
