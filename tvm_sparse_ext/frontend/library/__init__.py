"""What converters are built from. No converter imports another."""
