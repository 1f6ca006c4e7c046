"""Activates the drop-in where Tegula is on the path without being installed, and so has no .pth file.

`tegula run` puts this folder first on PYTHONPATH. The `sitecustomize` that it hides, if there is one, still runs.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    if os.environ.get("TEGULA_DROPIN") == "1":
        if importlib.util.find_spec("tegula") is None:  # it was found through a relative path, or the working folder
            sys.path.append(os.path.normpath(os.path.join(here, "..", "..", "..")))
        importlib.import_module("tegula.dropin").activate()
    hidden = importlib.machinery.PathFinder.find_spec(__name__)
    if hidden is not None and hidden.loader is not None:
        sys.modules[__name__] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules[__name__])


_start()
