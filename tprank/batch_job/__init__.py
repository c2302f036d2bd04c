"""A file of requests in, a file of answers out, resumably. `job.BatchJob` runs it; see docs/batch.md."""
