"""What tells users about compiled code: `explain`, its report, and `verify=True`."""
