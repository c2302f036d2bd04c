"""The programs behind the figures in the docs. Run one from the checkout with `python -m benchmarks.NAME`."""
