"""The server's first process. It forks the sessions, so nothing here may touch CUDA."""
