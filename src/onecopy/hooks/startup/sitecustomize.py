"""Python imports this as it starts, once `onecopy run` or `install` has put its folder on PYTHONPATH.

The folder holds nothing else. Any Python may get here, so this file keeps to the oldest syntax.
"""

import os
import sys


def _install():  # type: ignore[no-untyped-def]
    try:
        from onecopy.hooks.installation import install_as_told
    except Exception:  # This Python has no onecopy, and runs as it would alone.
        return
    install_as_told()


_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _folder]
_this_module = sys.modules.pop(__name__)
try:
    __import__("sitecustomize")  # the one that this hides. If there is none, `site` expects the error.
finally:
    _install()  # type: ignore[no-untyped-call]
