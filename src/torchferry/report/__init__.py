"""Shows results and errors to the user.

`terminal.py` prints them, `data.py` gives them as JSON, and `page.py` fills in `page.html` for `--report`.
`wording.py` has the phrases that those share. `viewer.py` serves Netron for `torchferry view`.
"""
