"""A model's networks, and what predicting needs of them. Nothing here imports Lightning."""
