"""Real runtimes, each in a child process."""
