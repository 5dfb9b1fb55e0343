"""What shifts between environments: tests and searches that need no model and no Trainer."""
