"""What every stage shares: errors, size expressions, the input contract and results."""
