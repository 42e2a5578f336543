"""Runs a file in its real runtime, in a child process. Nothing here knows a particular runtime.

`Runtime` says how a worker is started, and `Runner` starts one and talks to it. The worker itself lives in its
target's folder, and is built on `serving.py`.
"""
