"""The public functions. `torchferry` exports them on first use."""
