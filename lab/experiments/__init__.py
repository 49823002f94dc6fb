"""Questions that take several runs to answer. They leave the user's arrays alone."""
