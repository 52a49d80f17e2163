"""Run a session's calls, and contain their failures."""
