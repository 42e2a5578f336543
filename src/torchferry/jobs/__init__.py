"""One file for each command or public function, named after it. The command line and the functions both call these.

`reporting.py` is no job: it writes the page of `--report` for those that have one.
"""
