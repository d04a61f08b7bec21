import subprocess
import sys

import pytest

from launcher.contract.errors import Refused
from launcher.contract.events import Progress
from launcher.models.sizes import measure
from launcher.models.source import download, open_folder, open_hub
from tests.support.models import REAL_MODEL, real_model, tiny_model


def test_a_hub_model_is_measured_before_its_weights_are_fetched_and_fetched_once(tmp_path, monkeypatch, capfd):
    real_model()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    source = open_hub(REAL_MODEL)
    assert not list(tmp_path.rglob("*.safetensors"))
    sizes = measure(source.checkpoint, "float32")
    assert sum(sizes.layers) + sizes.embedding + sizes.shared == 4 * 134_515_008

    events = []
    fetched = download(source, events.append)
    assert measure(fetched.checkpoint, "float32") == sizes
    assert [event.done for event in events] == sorted(event.done for event in events)
    assert any(0 < event.done < event.total * 0.9 for event in events)
    assert events[-1] == Progress(f"downloading {REAL_MODEL}", 2 * 134_515_008, 2 * 134_515_008)
    assert open_hub(REAL_MODEL) == fetched
    assert "%|" not in capfd.readouterr().err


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
    code = "import sys, launcher.ops.serving; print({'torch', 'numpy', 'huggingface_hub'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
