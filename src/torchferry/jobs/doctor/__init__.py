"""What works on this machine. Nothing here imports a package that might be broken: child processes do."""
