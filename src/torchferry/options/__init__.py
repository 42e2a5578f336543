"""Every option of a conversion, declared once.

`groups.py` lists the options. The command line, its help, and the signatures of `torchferry.convert` and
`torchferry.verify` are all made from that list.
"""
