"""Every option of a conversion, declared once.

`groups.py` lists the options, and is the only file to edit for a new one. The command line, its help, and the
signatures of `torchferry.convert` and `torchferry.verify` are all made from that list.
"""
