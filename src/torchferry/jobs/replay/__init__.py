"""`replay`: runs the user's own script, with converted files answering its model's calls.

`job.py` runs the script and sums up. `dispatch.py` chooses the file for each call, and `served_file.py` runs it.
`carried_state.py` is for files with state.
"""
