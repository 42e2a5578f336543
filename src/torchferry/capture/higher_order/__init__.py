"""Traces the code that torch would run outside Python, where no guard could see its branches and loops.

    operators        `cond`, `while_loop`, `scan`, `map` and `associative_scan`, also in exported programs.
    flex_attention   `flex_attention` and its block masks, as dense attention. `score_functions` runs its callbacks.
    torchscript      An interpreter for scripted functions and modules. `script_builtins` has what it does in Python.

All their loops become Loops through `loops/functional.py`.
"""
