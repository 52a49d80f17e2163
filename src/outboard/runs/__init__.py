"""Give a program its GPUs for as long as it runs: by a server, or by a lease."""
