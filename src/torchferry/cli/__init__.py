"""The command line: one file for each command, which reads its flags and calls its job in `jobs/`.

A command imports its job only when it runs, so that `--help` never waits for torch.
"""
