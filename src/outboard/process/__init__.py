"""Child processes, threads and locks. These modules use only the standard library."""
