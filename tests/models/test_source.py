import json
import os
import pickle
import subprocess
import sys
import textwrap

import pytest

from launcher.contract.errors import Refused
from launcher.contract.events import Progress
from launcher.host.agent.calls import weights
from launcher.models.sizes import measure
from launcher.models.source import open_folder, open_hub
from tests.support.cluster import run
from tests.support.hub import serving_as_hub
from tests.support.models import tiny_model


@pytest.fixture(params=["no index", "a stale index", "a mirror that lags"])
def hub(tmp_path, request):
    tiny_model("llama", tmp_path / "model", intermediate_size=8192)  # 32 MB, which the client takes in several blocks
    if request.param == "a stale index":
        index = {"weight_map": {"lm_head.weight": "model-00005-of-00005.safetensors"}}
        (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps(index))
    with serving_as_hub(tmp_path / "model") as made:
        if request.param == "a mirror that lags":
            made.described = "f" * 40
        yield made


def run_on(hub, folder, code, **variables):
    """The hub's client reads its address and its cache's when it is imported, so this starts a process."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "cache"), "no_proxy": "127.0.0.1", **variables}
    return run([sys.executable, "-c", textwrap.dedent(code)], env=env, input=b"", check=True)


def test_a_hub_model_is_measured_before_its_weights_are_fetched_and_fetched_once(hub, tmp_path):
    code = """
        import pickle, sys
        from launcher.models.source import download, open_hub

        source, events = open_hub("tests/tiny"), []
        early = list(source.folder.glob("*.safetensors"))
        fetched = download(source, events.append)
        pickle.dump((source, early, events, fetched, open_hub("tests/tiny")), sys.stdout.buffer)
    """
    done = run_on(hub, tmp_path, code)
    source, early, events, fetched, again = pickle.loads(done.stdout)

    original = open_folder(tmp_path / "model").checkpoint
    assert early == []
    assert measure(source.checkpoint, "float32") == measure(original, "float32")
    assert fetched.checkpoint == original
    assert (fetched.folder / "model.safetensors").read_bytes() == (tmp_path / "model/model.safetensors").read_bytes()
    assert [event.done for event in events] == sorted(event.done for event in events)
    assert any(0 < event.done < event.total * 0.9 for event in events)
    total = sum(tensor.size for tensor in original.tensors)
    assert events[-1] == Progress("downloading tests/tiny", total, total)
    assert again == fetched
    assert hub.downloads.count("model.safetensors") == 1
    assert b"%|" not in done.stderr
    assert pickle.loads(run_on(hub, tmp_path, code, HF_HUB_OFFLINE="1").stdout)[0] == fetched


def test_a_repository_without_settings_is_refused(tmp_path):
    (tmp_path / "model").mkdir()
    code = """
        from launcher.contract.errors import Refused
        from launcher.models.source import open_hub

        try:
            open_hub("tests/empty")
        except Refused as refusal:
            print(refusal)
    """
    with serving_as_hub(tmp_path / "model") as hub:
        assert b"tests/empty has no config.json" in run_on(hub, tmp_path, code).stdout


def test_a_name_that_no_hub_model_can_have_is_refused():
    with pytest.raises(Refused, match="neither a folder nor a model on the hub"):
        open_hub("models/of/mine")


def test_a_folder_gets_a_new_version_when_its_weights_change(tmp_path):
    model = tiny_model("llama", tmp_path)
    first = open_folder(tmp_path).version
    assert open_folder(tmp_path).version == first
    model.save_pretrained(tmp_path)
    assert open_folder(tmp_path).version != first


def test_the_controller_needs_none_of_the_servers_packages():
    code = "import sys, launcher.ops.serving.workload; print({'torch', 'numpy', 'huggingface_hub'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_an_adapter_that_is_given_as_the_model_is_named_here_and_on_a_host(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    for read in (open_folder, lambda folder: weights.describe(None, str(folder))):
        with pytest.raises(Refused) as refusal:
            read(tmp_path)
        assert "set `adapter` to it" in refusal.value.findings[0].remedy
