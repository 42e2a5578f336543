"""What each target accepts, and how its files are written."""
