"""Where a model and its inputs come from: MODEL strings, checkpoints, input specs and scripts."""
