"""`batch`: many conversions from one file, each in a process of its own, and only those that are out of date.

    the command (`running.py`)
      -> a Dask task for each model (`cluster.py`)
        -> a supervisor, which ends what hangs, and cleans up (`supervisor.py`)
          -> a process that captures the model (`capturing.py`)
            -> a fork of that for each target

Read the files in this order:

- `job.py` is one conversion. `jobs_file.py` makes those, with `values.py` for each key, and `overlaps.py` for the
  paths that must be apart.
- `record.py` says whether a job is unchanged. It keeps what `watching.py` saw the job read, in the terms of
  `file_states.py`.
- The four files in the diagram, with `exchange.py` for how the processes talk, and `outcomes.py` for how a job ended.

Only `capturing.py` imports torch, and only `cluster.py` imports Dask.
"""
