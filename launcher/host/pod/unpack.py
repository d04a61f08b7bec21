"""The `__main__` of a pod's runtime.zip. It unpacks the host code, which comes in parts beside it, and starts it."""

import io
import json
import os
import shutil
import sys
import zipfile


def unpack(parts_folder: str, library: str) -> None:
    packed = io.BytesIO()
    for name in sorted(name for name in os.listdir(parts_folder) if name.startswith("lib-")):
        with open(os.path.join(parts_folder, name), "rb") as part:
            packed.write(part.read())
    draft = f"{library}.pod"
    zipfile.ZipFile(packed).extractall(draft)
    try:
        os.rename(draft, library)
    except OSError:  # an agent has just put the same code there
        shutil.rmtree(draft)


if __name__ == "__main__":
    sys.path[0] = json.loads(os.environ["DDPCTL_POD"])["library"]
    unpack(os.path.dirname(sys.argv[0]), sys.path[0])
    from launcher.host.pod.main import main

    main()
