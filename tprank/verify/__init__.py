"""`tprank verify`: N ranks against one, each kernel against its reference, and the model against transformers."""
