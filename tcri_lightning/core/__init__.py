"""Tasks, batches and results: what every other part speaks in."""
