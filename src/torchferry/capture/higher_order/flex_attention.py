import contextlib
def attend(*a): raise NotImplementedError
def lazy_block_masks(r): return contextlib.nullcontext()
