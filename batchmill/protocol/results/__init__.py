"""What a result looks like to its reader."""
