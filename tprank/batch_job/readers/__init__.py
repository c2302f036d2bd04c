"""The formats of a job's input, each read as a `Table`, and how a table's records become rows."""
