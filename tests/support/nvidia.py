"""A stand-in for nvidia-smi.

Its fields, placeholders and errors follow published output: the captures of drivers 590 to 610 on Linux and Windows in
utkuozdemir/nvidia_gpu_exporter, `-q` under WDDM in NVIDIA/nvidia-docker#1458, and driver 470 in huggingface/candle#733.
"""

import json
import sys

PROGRAM = """#!{python} -S
import json, sys
cards, apps = json.loads({machine!r})
if sys.argv[1:] == ["-q", "-d", "PIDS"]:
    print("\\n==============NVSMI LOG==============\\n\\nGPU 00000000:01:00.0\\n    Processes")
    for app in apps:
        for indent, label, value in (
            (8, "GPU instance ID", "N/A"), (8, "Compute instance ID", "N/A"), (8, "Process ID", app["pid"]),
            (12, "Type", app["type"]), (12, "Name", app["process_name"]),
            (12, "Used GPU Memory", "Not available in WDDM driver model"),
        ):
            print((" " * indent + label).ljust(42) + ":", value, end={newline!r})
    sys.exit()
query, _, fields = sys.argv[1].partition("=")
assert sys.argv[2:] == ["--format=csv,noheader,nounits"]
for row in {{"--query-gpu": cards, "--query-compute-apps": apps}}[query]:
    try:
        cells = [row] if isinstance(row, str) else [str(row[field]) for field in fields.split(",")]
    except KeyError as error:
        print('Field "%s" is not a valid field to query.\\n' % error.args)
        sys.exit(2)
    print(", ".join(cells), end={newline!r})
"""


def uuid(index):
    return f"GPU-{index}b1c77e2-5d0a-4f38-9c61-0e4a7d2b8f53"


def card(index, name="NVIDIA H100 80GB HBM3", total=81559, free=81081, busy=0, driver="590.48.01", capability="9.0"):
    """With no `capability`, it is a card whose driver is too old to know that field."""
    fields = {"index": index, "name": name, "uuid": uuid(index), "utilization.gpu": busy, "driver_version": driver}
    return {**fields, "memory.total": total, "memory.free": free, **({"compute_cap": capability} if capability else {})}


def app(pid, index, used, kind="C", name="python"):
    return {"pid": pid, "gpu_uuid": uuid(index), "used_gpu_memory": used, "type": kind, "process_name": name}


def program(cards, apps=(), newline="\n"):
    """The text of an executable. A string among the `cards` is a line of error."""
    return PROGRAM.format(python=sys.executable, machine=json.dumps([cards, apps]), newline=newline)


def install(folder, cards, apps=(), newline="\n"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "nvidia-smi").write_text(program(cards, apps, newline))
    (folder / "nvidia-smi").chmod(0o755)
