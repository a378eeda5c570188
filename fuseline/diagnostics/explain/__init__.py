"""Records what a call runs and how long each step takes, and undoes what the call changed."""
