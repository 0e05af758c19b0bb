"""What runs in a replica. Private: nothing here is public API."""
