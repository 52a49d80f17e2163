"""The host's half of `outboard run --on-host`. The laptop's half is `outboard/runs`."""
