"""What `explain` needs of the compiler: a trial call, and the record of what it ran."""
