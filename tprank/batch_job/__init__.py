"""A file of requests in, a file of answers out, resumably. Start at `job.run_job`.

The way from a cell to its output line:

1. One of the `readers` gives each row's cells as a `Record`.
2. `readers.table_rows` makes that a `Row`, with an id and a request's fields. A JSON request is a `Row` at once,
   and `readers.recordings` makes those that have audio.
3. `row_requests` adds the command's flags and encodes it, as a `RowRequest`.
4. `feeder` sends it, and makes the reply an `Answer`, or else an error. `transcripts` and `line_requests` send
   what takes several requests: recordings, and OpenAI's lines.
5. `output.format_line` makes that the row's line.

Lines are read back only to resume (`resume`), and for --table (`result_table`).
"""
