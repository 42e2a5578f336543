"""Captures a Python loop of the model as one ONNX Loop, where unrolling would specialize a size or the data.

Take this function, with the length of `x` dynamic:

    def forward(self, x):
        h = torch.zeros(4)
        outputs = []
        for t in range(x.shape[0]):
            gate = x[t].sigmoid()
            h = h * gate + x[t]
            outputs.append(h)
        return torch.stack(outputs)

A plain trace would hold one copy of the body for each row of the example. Instead:

1. The function is compiled again, so that a `LoopDriver` supplies the loop's items and can assign the function's
   variables between iterations (`syntax`, `loop_driver`).
2. `range(x.shape[0])` becomes a trip count and a formula for the item at a symbolic index (`iterables`).
3. The source shows that `h` is read before it is assigned, so it is live-out of an iteration. `t` and `gate` are
   temporaries. They are deleted between iterations, so that a read which this analysis missed raises a NameError.
4. One iteration is traced, with placeholders for its index and for the loop-carried variable `h` (`body`).
5. Everything that the function's variables lead to is compared before and after that iteration (`reachable_state`,
   `changes`). Here `outputs` has grown, which the loop's plan did not foresee (`plans`). The plan gains a scan
   output, and tracing starts again. This repeats until an iteration changes nothing outside the plan.
6. The remaining iterations run untraced, since the code after the loop needs real values to go on with.
7. `h` and `outputs` are bound to the results of the Loop. `outputs` is then a list of dynamic length, which
   `torch.stack` takes without iterating over it (`lists`).

The graph is:

    h_final, stacked = Loop(trip_count=Shape(x)[0], cond=true, zeros(4))
        body(t, cond, h):
            h_next = h * Sigmoid(x[t]) + x[t]
            yield true, h_next, h_next

A variable that only settles after the first iteration, as when `h = None` becomes a tensor, is handled by loop peeling:
the first iteration or two are traced as straight-line code ahead of the Loop. A loop whose state cannot be carried is
unrolled as Python runs it, and the reason is kept for the error message.

`scan`, `while_loop` and the loops of TorchScript have no Python source to compile again. `functional` runs their bodies
in a loop of its own, which goes through the same steps from 4 on.

Read `plans` first, then `loop_driver`, `body` and `changes`. `ragged_batches` keeps `x.split(lengths.tolist())` lazy.

A loop that stays unrolled, and branches on data in each iteration, is the job of `joined_iterations`, with `join_plans`
and `bounded_indices`.
"""
