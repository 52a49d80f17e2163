"""Share one GPU host among colleagues: leases, their daemon, and workspaces."""
