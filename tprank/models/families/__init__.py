"""The native families, each a declaration from a config and a checkpoint to a spec. None mentions a rank."""
