"""The command, and what it inspects, compares and times with."""
