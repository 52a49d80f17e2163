"""A session's process: its connection, its threads and its loop over frames."""
