"""Model families, and the decoder stack that they share."""
