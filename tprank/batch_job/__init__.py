"""A file of requests in, a file of answers out, resumably. `job.Job` ties the parts together; see docs/batch.md."""
