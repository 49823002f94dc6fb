"""The `splitlab` command, with its check of the devices and its runner of scripts."""
