"""Owners' named caches of answers. They are in the storage, and Redis only lists their objects."""
