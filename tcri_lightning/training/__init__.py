"""What a training loop needs beyond its objective, and every private name of Lightning."""
