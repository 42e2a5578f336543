"""Explores the branches of a model, and merges their traces into one graph.

This is how `if x.shape[2] > 64:` becomes an If. The files are best read in this order.

1. `path_tree`: The trace of the example, at h=32, has a guard that says that `h > 64` is False. In the tree of all
   traces that is a branch with one known side.
2. `coverage`: The guard is evaluated at each point of the *domain*, a sample of thousands of sizes for the dynamic
   axes. The points with h > 64 leave the tree, so they are an unexplored path.
3. `explorer`: The model is traced again on an input of such a size, and so on until no path is unexplored.
4. `proofs`: A sample can miss a side, such as `h * w == 720 * 1280`. So a solver is asked for a size that takes each
   side that no point takes. It finds one, which is traced as in step 3, or it proves that there is none.
5. `merge`: Each branch is then removed from the tree, from the leaves up, in one of the next two ways.
6. `equivalence`: If the graph of one side is right at the other side's sizes too, that graph is used, with no If.
7. `tail_merge`: Otherwise the nodes that differ go into an If on `h > 64`, and the nodes after them are shared.

A branch on data, such as `if x.sum() > 0:`, is handled alike, except that no choice of sizes leads to its other side.
The explorer forces the outcome of the test instead.

The other files serve these steps.

- `decision_tree` holds the branches that remain for `merge`.
- `size_choice` picks the sizes for the next trace.
- `untraced_runs` runs each input in plain PyTorch first.
- `failed_traces` decides what an error in a trace shows.
- `budgets` says when a path is not worth another trace.
- `loop_remedies` has a loop captured or joined, where its branches make too many paths.
- `joint_flips` takes the other sides of many branches on data in one trace, as for experts or for blocks.
- `generalization` ends an exploration early when one trace's graph is right for all the others.
- `unbacked` reasons about tests on sizes that depend on the data, such as the number of detections.
- `limits` runs PyTorch just outside each limit on the sizes, to show that the limit is the model's own.
- `region` answers questions about size expressions on a part of the domain.

Invariant: each guard ends as `proved`, `merged`, `limit` or `checked` (see `GuardOutcome`), or the model is refused.
"""
