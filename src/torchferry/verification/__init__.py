"""Checks that a written file computes what its reference does, by running both on many inputs.

The reference is the PyTorch model, or the file that was converted or edited. Each input is called a probe.
Start with `verifier`, which drives the rest:

- `reference`, `model_reference`, `file_reference`: what the file is compared with.
- `probes`, `prober`, `probe_sizes`, `probe_values`, `edge_values`, `learned_limits`: the choice of the probes.
- `comparison`, `tolerance`: how large an error may be, and what shows nothing.
- `edge_mismatch`, `specification`: whether a mismatch at an edge is the graph's fault.
- `diagnosis`, `divergence`, `activations`: the layer at which a wrong file begins to differ.
- `weak_evidence`: the warnings for a pass that proves little.
- `model_state`, `state_reads`: what the model carries from one call to the next.
- `port_matching`, `synthetic_inputs`: names and inputs for a file that another tool wrote.
- `time_limit`: the end of a run that would not end by itself.
- `cases`: probes saved to disk, to verify a file where there is no model.

`captured_graph` is what the earlier stages hand to this one. Only `model_reference`, `model_state`, `activations` and
`kept_ops` import torch. The others must work without it, since an existing file can be converted without torch.
"""
