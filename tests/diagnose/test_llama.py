import pytest

from launcher.config.model import Serve
from launcher.contract.llama import Build
from launcher.diagnose.llama import check_builds
from tests.support.sites import site

OPTIONS = ("--rpc", "--device", "--kv-unified", "--jinja", "--cors-origins")
BUILD = Build("/bin/llama-server", "/bin/ggml-rpc-server", "1.0.0 (build 9900, commit f5e6915aa)", OPTIONS, ())


def problems(first=BUILD, second=BUILD, cors=(), **settings):
    sites, serve = [site("a", 1), site("b", 2, **settings)], Serve("m.gguf", cors=cors, speculation="off")
    return [str(found) for found in check_builds(serve, sites, {"a": first, "b": second}, has_key=True)]


def test_a_shallow_clone_of_the_same_commit_matches():
    assert problems(second=BUILD._replace(version="1.0.0 (build 1, commit f5e6915)")) == []


@pytest.mark.parametrize(
    ("case", "problem"),
    [
        ({"second": BUILD._replace(version="9222 (3c585b3)")}, "b: llama.cpp is version 9222 (3c585b3) here, but 1.0"),
        ({"second": BUILD._replace(worker=None)}, "b: there is no ggml-rpc-server beside"),
        ({"second": None}, "b: a GGUF model needs llama.cpp, and llama-server is not on PATH"),
        ({"devices": (0,)}, "b: it was given 1 GPU, but /bin/llama-server sees 0"),
        ({"first": BUILD._replace(options=OPTIONS[:-1]), "cors": ("http://x",)}, "it has no --cors-origins"),
    ],
)
def test_a_build_that_will_not_do_is_named(case, problem):
    (found,) = problems(**case)
    assert problem in found
