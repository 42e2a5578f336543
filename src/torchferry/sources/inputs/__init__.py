"""Turns the user's files and values into input arrays. Nothing here imports torch, as running a file needs none.

`images.py` reads and preprocesses an image. `feeding.py` fits arrays and images to the inputs that a file declares.
"""
