"""What is in a file of any target, found without reading its weights."""
