"""The lab against its peers. Run `python -m benchmarks`; docs/benchmarks.md has the method."""
