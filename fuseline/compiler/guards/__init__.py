"""The guards that Dynamo lacks, and the shortcuts past those that cannot have failed."""
