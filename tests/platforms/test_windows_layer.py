"""The Windows system layer, tested by pytest itself on Windows Python under Wine."""

from pathlib import Path

import pytest

from tests.support.wine import windows_path

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.parametrize("tests", ["tests/host/system/test_processes.py", "tests/platforms/on_windows.py"])
def test_passes_on_windows_python(wine, tests):
    packages = Path(pytest.__file__).parents[1]  # pytest is pure Python
    env = {"PYTHONPATH": windows_path(packages), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = ["--noconftest", "-p", "no:cacheprovider", "-p", "no:faulthandler", "--color=no", "--capture=sys", "-v"]
    result = wine.python("-B", "-m", "pytest", *options, tests, cwd=CHECKOUT, env=env, timeout=240)
    assert result.returncode == 0, result.output
    assert "SKIPPED" not in result.stdout
