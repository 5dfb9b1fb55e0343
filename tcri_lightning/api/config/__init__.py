"""Configurations: reading them, building what they name, and telling them apart."""
