import pytest

from launcher.config.model import Program
from launcher.project.needs import needs_of


@pytest.mark.parametrize(
    ("files", "program", "needs"),
    [
        ({"a.py": "import os, torch.distributed as dist"}, Program("a.py"), ("torch",)),
        ({"a.py": "import mlx.core as mx"}, Program("a.py"), ("mlx",)),
        ({"a.py": "# import torch\nprint('import torch')"}, Program("a.py"), ()),
        ({"a.py": "try:\n import torch\nexcept ImportError:\n pass"}, Program("a.py"), ()),
        ({"s/a.py": "from b import c", "s/b.py": "import a\nfrom torch import nn"}, Program("s/a.py"), ("torch",)),
        ({"p/__main__.py": "from . import b", "p/b.py": "import torch"}, Program(module="p"), ("torch",)),
        ({"a.py": "import accelerate", "accelerate.py": ""}, Program("a.py"), ()),
        ({"a.py": "def broken(:"}, Program("a.py"), ()),
        ({}, Program(module="torch.utils.collect_env"), ("torch",)),
        ({}, Program(module="elsewhere"), None),
        ({}, Program(command=("uv", "run", "a.py")), None),
    ],
)
def test_a_need_is_an_import_that_cannot_be_skipped(tmp_path, files, program, needs):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    assert needs_of(program, tmp_path) == needs
