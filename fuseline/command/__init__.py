"""The `fuseline` command."""
