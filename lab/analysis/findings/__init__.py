"""Why a run was slow. Each rule names a cause and proposes a change, and the model prices it."""
