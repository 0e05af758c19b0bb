"""Batches and their parcels: staging, leasing, reading and retrying them."""
