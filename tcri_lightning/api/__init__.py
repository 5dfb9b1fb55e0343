"""Whole workflows as plain Python calls. The command line only parses for them, and prints."""
