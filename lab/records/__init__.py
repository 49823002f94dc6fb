"""Spans and plans as plain data, and their file format."""
