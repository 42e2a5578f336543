"""Finds what a bare checkpoint does not say: the class that saved it, its arguments, and an input that it accepts.

Read `opening.py` first. It decides when to search, and turns the answer into the options of an ordinary conversion.
`search.py` drives a child process (`worker.py`, within the limits of `sandbox.py`), in which the rest happens:

1. `saved_weights.py` reads the checkpoint, and `layouts.py` compares its keys and shapes with a model's.
2. `source_tree.py` parses the repo, `scripts.py` marks the files that must not run, and `candidates.py` picks the
   classes and functions worth building. Without a repo, `zoos.py` picks among torchvision's and timm's.
3. `seeds.py` lists the arguments that the repo itself would use. It evaluates the repo's calls with
   `static_values.py`, on the config files and argparse defaults of `settings.py`.
4. `solver.py` changes those arguments until every key and shape fits. `building.py` builds each attempt on the meta
   device, `other_values.py` says what else an argument might be, and `recipes.py` has the types that they share.
5. `fits.py` lists the builds that fit, and `decision.py` runs them, refuses if they differ, and says where each
   argument came from.

`examples.py` finds an input by trial runs, among the shapes that `input_forms.py` proposes.
"""
