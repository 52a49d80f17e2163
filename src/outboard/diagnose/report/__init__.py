"""Problem reports: what goes into one, and what is masked in that."""
