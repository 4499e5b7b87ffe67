"""Starts Outboard's plug-ins in each interpreter of a job, and then runs the `sitecustomize` that this one hides.

The job's PYTHONPATH begins with this folder. Any Python may find the file there, so its syntax suits them all.
"""

import os
import sys

WANTED_BY = ("OUTBOARD_RELAXED",)

if sys.version_info >= (3, 6) and "OUTBOARD_JOB" in os.environ:
    __import__("_outboard_cpu_only")

if sys.version_info >= (3, 10) and any(os.environ.get(name) for name in WANTED_BY):
    import outboard_plugins

    outboard_plugins.start()

_folder = os.path.dirname(os.path.abspath(__file__))
_entries = [(place, entry) for place, entry in enumerate(sys.path) if os.path.abspath(entry) == _folder]
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)  # If there is none, whoever imported this one hears just that.
finally:
    for _place, _entry in _entries:
        sys.path.insert(_place, _entry)
