"""Every Python that the tests start imports this, since `conftest.py` puts its folder on PYTHONPATH.

Most of those processes import torch and end within seconds. A third of that time would go on full garbage
collections, which walk through all of torch to find nothing. Young objects are collected as usual.
"""

import atexit
import gc
import sys


def _skip_collections_at_exit():
    # Python clears the modules that are still alive, so their open files are flushed all the same.
    sys._modules_to_clear = list(sys.modules.values())
    gc.freeze()


young, middle, _ = gc.get_threshold()
gc.set_threshold(young, middle, 100)
atexit.register(_skip_collections_at_exit)

# With jsonschema, nbformat would take a second to build this grammar for IRIs, of which notebooks have none.
sys.modules["rfc3987_syntax"] = None
