"""Captures a running PyTorch module as the canonical ONNX graph, and finds the inputs for which that graph is valid.

The model runs eagerly on real tensors, but the sizes that it reads are symbolic. One run, a *trace*, records the
operators that were called, and a *guard* wherever Python decided something by a size or by a tensor's value. A trace is
right only for the inputs that pass its guards, so the model is traced again until every valid input has a trace:

    def forward(self, x):                  trace 1, at h=32:   guard `h > 64` is False    head(x)
        if x.shape[2] > 64:                trace 2, at h=65:   guard `h > 64` is True     head(pool(x))
            x = self.pool(x)
        return self.head(x)                merged:             head(If(h > 64, then=pool(x), else=x))

Read `model_capture` first, then `paths`. These are the layers from the bottom; each imports only from those before it.

    refusals        The errors for models that cannot be captured: what, where, and what to do.
    ir              The graph that traces build: values, the graph builder, and symbolic shape inference.
    symbolic        The symbolic numbers that the model gets for its sizes, and the guards that their use leaves.
    ops             The translation of each aten operator, as graph nodes or as a decomposition.
    tracer          Torch's function mode and dispatch mode, which watch a run; views and in-place writes; join points.
    loops           Turns a Python loop whose length depends on the inputs into a Loop.
    rewrite         Recompiles a function of the model, so that calls such as `int(size)` can be intercepted.
    higher_order    Traces `scan`, `while_loop`, `flex_attention` and their like, and interprets TorchScript.
    trace           The record of one run: its guards, its outputs, and the error that ended it, if any.
    trace_session   Runs the model once under all of the above, and returns a `Trace`.
    paths           Traces the other side of each branch, and merges all the traces into one graph.
    size_nodes      Writes the ONNX nodes that compute a size expression.
    to_onnx         Writes the merged graph as an ONNX model.
    placement       Decides what goes inside each If and Loop.
    fallback        Tries `torch.onnx.export` on a model that has an operator without a translation.
    model_capture   The entry points, `capture` and `plan_probes`.
"""
