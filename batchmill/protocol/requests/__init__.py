"""What a row can ask for, and checking that."""
