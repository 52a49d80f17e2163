"""A session's storages, and the cache of uploads."""
