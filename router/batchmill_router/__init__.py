"""The Serve application and its local launcher. Private: nothing here is public API."""
