"""What each command does with its options. They are imported only when they run."""
