"""What every Python process under `cupool run` loads at its start.

It is apart from `cupool`, and imports next to nothing, so that a process without a framework stays as it is.
Python finds it in two ways. `cupool.pth` works where cupool is installed, whatever a job does to PYTHONPATH.
`path/sitecustomize.py` works for any other Python.
"""
