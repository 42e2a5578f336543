"""Builds the module that a MODEL string names, and loads its weights.

Read `loading.py` first. It calls on the others:

- `import_roots.py` imports the user's file, and `saved_models.py` reads a model that was saved whole.
- `hubs.py` builds a model of torchvision, timm or Hugging Face, each through its own `hub_*.py`. They take and
  give the types of `built_model.py`. `image_processors.py` finds how a Hugging Face model wants its images.
- `text_encoders.py` gives a Hugging Face model `token_type_ids` and a pooled embedding. `sentence_modules.py` reads how
  sentence-transformers pools, and `sentence_pooling.py` has the layers for that.
- `pickles.py`, `shards.py` and `exported_programs.py` read saved files safely.
- `checkpoints.py` finds the model's weights in one, and `state_dicts.py` loads them.
- `processing.py` joins the model and the user's pre- and post-processing into one module.
"""
