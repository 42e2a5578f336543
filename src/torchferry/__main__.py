"""`python -m torchferry`."""

from torchferry.commands.main import main

main()
