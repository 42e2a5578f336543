"""`python -m torchferry`."""

from torchferry.cli.main import main

main()
