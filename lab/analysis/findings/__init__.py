"""Why a run was slow, and what a change would save. docs/findings.md gives each model."""
