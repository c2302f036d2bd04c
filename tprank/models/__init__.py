"""Models: the native families, what runs them, and the transformers backend for the rest."""
