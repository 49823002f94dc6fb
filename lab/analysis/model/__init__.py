"""How long a run would take after a change. docs/findings.md describes the method."""
