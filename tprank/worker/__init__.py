"""What every rank runs: loading its shard, and the lockstep loop."""
