"""Deciding which device gets which chunk, and waiting for them."""
