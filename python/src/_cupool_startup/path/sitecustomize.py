"""`cupool run` puts this folder first in PYTHONPATH. Any Python may run this, even Python 2."""

import os
import sys

folder = os.path.dirname(os.path.abspath(__file__))

if os.environ.get("CUPOOL_RUN") == "1" and sys.version_info[:2] >= (3, 7):
    sys.path.append(os.path.dirname(os.path.dirname(folder)))
    try:
        __import__("_cupool_startup.job")
    finally:
        sys.path.pop()

# The `sitecustomize` that this one hides takes its place. If there is none, Python ignores the ImportError.
# The folder returns to the path, from which some launchers make their workers' PYTHONPATH.
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
this = sys.modules.pop("sitecustomize")  # Python 2 clears a module that nothing refers to.
try:
    __import__("sitecustomize")
finally:
    sys.path.insert(0, folder)
