"""Work out what a call returns, when the core has no plan for it yet."""
