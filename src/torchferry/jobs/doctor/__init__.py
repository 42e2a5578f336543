"""`torchferry doctor`: finds out what works on this machine, and gives the commands that fix the rest.

It must work where packages are broken, so whatever might be is imported only in child processes. Read
`diagnosis.py` first. `packages.py` reads the metadata of what is installed, and `trials.py` is one such child.
"""
