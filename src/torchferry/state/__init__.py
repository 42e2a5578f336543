"""Lifts what a model keeps from one call to the next to inputs and outputs of its file, for `--stateful`.

    def forward(self, x):                       def step(x, state_h, state_calls):
        self.calls += 1                             h = cell(x, state_h)
        self.h = self.cell(x, self.h)       ->      calls = state_calls + 1
        return self.h / self.calls                  return h / calls, h, calls

The step is a function without state, so it is captured and verified like any model. Read `lifting` first.

    growing_lists   Keeps a list that grows with each call in one tensor.
    forms           Splits a Python value into its form, and the tensors and numbers in it.
    places          Reads and writes all the places that hold state.
    layout          Gives the forms that the state takes one set of tensors, with their dynamic axes.
    observations    What has been seen of the state so far, from which the layout follows.
    arguments       The model with its cache arguments taken off its inputs.
    step_model      The step, as a `BoundModel`.
    counters        Finds how many calls it takes until a guard on a counter has another outcome.
    sequences       The runs of calls that find the forms, guide the traces, and verify the file.
    later_calls     Traces a later call beside a first one, to show that a place can be left out.
    search          Finds the places that hold state and are not lifted yet.
    lifting         Repeats search and capture until no call leaves anything else behind.
"""
