"""Bodies, replies, errors and keys, whatever the route."""
