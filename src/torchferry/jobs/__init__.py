"""One file for each command, named after it. The command line and the public functions both call these."""
