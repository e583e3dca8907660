"""The GPU tests must collect on a machine that has none of the frameworks. CI skips nothing."""

import os
from importlib.util import find_spec

import pytest


class _Skipped(pytest.Module):
    def collect(self):
        pytest.skip(self.reason)


def skip_without(packages, module_path, parent):
    """For `pytest_pycollect_makemodule`."""
    missing = [name for name in packages if find_spec(name) is None]
    if not missing or os.environ.get("CI") == "true":
        return None
    module = _Skipped.from_parent(parent, path=module_path)
    module.reason = f"needs {', '.join(missing)}"
    return module
