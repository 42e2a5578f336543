"""From a running module to the canonical graph, and the inputs for which it holds."""
