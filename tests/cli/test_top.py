import io

import pytest
from rich.console import Console

from launcher.cli.top import Screen
from launcher.contract.queue import GpuProcess
from launcher.contract.top import GpuLoad, HostLoad, Top, Waiting


def top_of(hosts, gpus=8, queued=0, percent=100):
    process = GpuProcess(7, 0, "ann", "/venv/bin/python [red]\x1b[2Jtrain.py " + "--flag " * 40)
    cards = [GpuLoad(index, "H100", 0, 0, 80 * 10**9) for index in range(gpus)]
    cards[0] = cards[0]._replace(percent=percent, job="resnet", user="ann", users=(process,))
    loads = [HostLoad(f"gpu{number:02}", 50, 10**10, 10**11, tuple(cards), ("resnet",)) for number in range(1, hosts)]
    queue = tuple(Waiting(f"job{number}", "bob", 4, ("gpu01",), 0) for number in range(queued))
    return Top((*loads, HostLoad(f"gpu{hosts:02}", error="it did not answer")), queue)


def drawn(screen, top, width, height):
    console = Console(file=io.StringIO(), width=width)
    console.print(screen.draw(top, width, height))
    return console.file.getvalue()


@pytest.fixture(autouse=True)
def _on_a_terminal(monkeypatch):
    monkeypatch.setattr("launcher.cli.tables.is_terminal", lambda stream: True)


@pytest.mark.parametrize(("hosts", "width", "height"), [(2, 80, 24), (10, 80, 24), (64, 80, 24), (64, 200, 50)])
def test_every_host_and_the_head_of_the_queue_fit_the_screen(hosts, width, height):
    text = drawn(Screen(), top_of(hosts, queued=100), width, height)

    assert len(text.splitlines()) <= height
    assert all(f"gpu{number:02}" in text.partition("\n")[2] for number in range(1, hosts + 1))
    assert f"no answer from gpu{hosts:02}" in text and "job0" in text and " more" in text


def test_a_gpu_has_its_history_and_its_holder_as_plain_text():
    screen = Screen()
    for percent in (0, 50, 100):
        text = drawn(screen, top_of(2, percent=percent), 140, 24)
    assert "▁▄▇ 100%" in text and "ann resnet python [red]train.py" in text and "\x1b" not in text


def test_long_names_are_shortened_before_any_host_is_left_out():
    top = top_of(64, queued=100)
    top = top._replace(hosts=tuple(host._replace(name=f"lab-node-{host.name[3:]}") for host in top.hosts))
    text = drawn(Screen(), top, 80, 24)
    assert len(text.splitlines()) <= 24 and all(f"{number:02} ▇·" in text for number in range(1, 64))
    assert "64 down" in text


@pytest.mark.parametrize(("hosts", "holder"), [(2, "ann resnet python"), (10, "resnet")])
def test_eighty_columns_leave_room_for_who_holds_a_gpu(hosts, holder):
    text = drawn(Screen(), top_of(hosts), 80, 24)
    assert holder in text and "it did not answer" in text
