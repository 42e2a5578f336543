"""Builds the module that a MODEL string names, and loads its weights.

Read `loading.py` first. It calls on the others:

- `import_roots.py` imports the user's file, and `hubs.py` builds a model of torchvision, timm or Hugging Face.
- `pickles.py` reads a saved file safely, and `checkpoints.py` finds the model's weights in it.
- `processing.py` joins the model and the user's pre- and post-processing into one module.
"""
