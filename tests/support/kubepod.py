"""A pod's one container, without a container runtime: its own command, env and mounts, in new namespaces on a lab host.

The image named IMAGE is this machine's files, read by an unprivileged user. No other image can be pulled.
There are no cgroups: a SIGKILL from outside stands for the OOM killer.
"""

import base64
import contextlib
import datetime
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from tests.support import processes
from tests.support.lab import USER_ID

IMAGE = "example.org/torch:test"
IMAGE_WORKDIR = "/usr/share"
BREAK_STREAMS = b"test: break the log streams"  # a line that ends every open log stream, as a rotation does

_ENTER = """set -e
PATH=/usr/sbin:/usr/bin:/sbin:/bin
hostname {hostname}
root={folder}/root
mount -t tmpfs -o mode=755 tmpfs $root
bind() {{
    if [ -d "$1" ]; then mkdir -p "$root$2"; else mkdir -p "$(dirname "$root$2")"; touch "$root$2"; fi
    mount --rbind "$1" "$root$2"
}}
for path in /usr /bin /sbin /lib /lib64 /etc /opt /root /home /sys /proc /dev/null /dev/zero /dev/urandom {prefix}; do
    if [ -e $path ]; then bind $path $path; fi
done
mkdir -m 1777 $root/tmp
bind {folder}/hosts /etc/hosts
{mounts}
exec chroot --userspec={user}:{user} $root env -i -C "$@"
"""


def timestamp():
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")


def expand(text, env):
    """Kubernetes' documented rule: $(NAME) is replaced if NAME is set, and $$ is $."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else env.get(m[1], m[0]), text)


class Missing(Exception):
    pass


class Container:
    def __init__(self, pod, lab, host, folder):
        self._pod, self._lab, self._host, self._folder = pod, lab, host, folder
        (self._spec,) = pod["spec"]["containers"]
        self._process = self._stopping = self._hosts = None
        self._waiting = {"reason": "ContainerCreating"}
        self.started = self.finished = None
        self.log, self.stream_breaks = [], 0
        (folder / "root").mkdir(parents=True)
        (folder / "message").touch()
        (folder / "message").chmod(0o666)

    def write_hosts(self, records):
        text = f"127.0.0.1 localhost\n{''.join(records)}{self._lab.lan(self._host)} {self._pod['spec']['hostname']}\n"
        if text != self._hosts:
            self._hosts = text
            # In place and in one write, since the file is mounted and being read.
            with open(os.open(self._folder / "hosts", os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:
                file.write(text.ljust(4000))

    def start(self, fetch):
        if self.started:
            return
        if self._spec["image"] != IMAGE:
            message = (
                f'Back-off pulling image "{self._spec["image"]}": ErrImagePull: failed to resolve reference: not found'
            )
            self._waiting = {"reason": "ImagePullBackOff", "message": message}
            return
        try:
            env, mounts = self._environment(fetch), list(self._mounts(fetch))
        except Missing as missing:
            self._waiting = {"reason": "CreateContainerConfigError", "message": str(missing)}
            return
        names = {"hostname": self._pod["spec"]["hostname"], "folder": self._folder, "prefix": sys.prefix}
        script = _ENTER.format(**names, user=USER_ID, mounts="\n".join(mounts))
        argv = [expand(word, env) for word in (*self._spec["command"], *self._spec.get("args", ()))]
        unshare = ("unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child")
        self._place = (self._spec.get("workingDir", IMAGE_WORKDIR), *map("=".join, env.items()))
        inside = ("sh", "-c", script, "sh", *self._place, *argv)
        command = self._lab.command_on(self._host, *unshare, *inside)
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process, self.started = subprocess.Popen(command, **pipes), timestamp()
        threading.Thread(target=self._collect, daemon=True).start()

    def stop(self, grace):
        if not self._stopping:
            self._stopping = time.monotonic()
            self._signal(signal.SIGTERM)
        elif time.monotonic() > self._stopping + grace:
            self.kill()

    def kill(self):
        self._signal(signal.SIGKILL)

    def status(self):
        state, phase = {"waiting": self._waiting}, "Failed" if self._stopping else "Pending"
        if self.finished:
            # nsenter and unshare pass a SIGKILL on in their own ways.
            code = self._process.returncode
            code = 137 if code < 0 or (code == 1 and b"sigprocmask" in b"".join(t for _, t in self.log[-2:])) else code
            reason = "Completed" if code == 0 else "OOMKilled" if code == 137 and not self._stopping else "Error"
            message = (self._folder / "message").read_text(errors="replace")[-4096:]
            if code and not message and self._spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
                message = b"".join(line for _, line in self.log[-80:]).decode(errors="replace")[-2048:]
            times = {"startedAt": self.started[:19] + "Z", "finishedAt": self.finished[:19] + "Z"}
            state = {"terminated": {"exitCode": code, "reason": reason, "message": message, **times}}
            phase = "Failed" if code else "Succeeded"
        elif self.started:
            state, phase = {"running": {"startedAt": self.started[:19] + "Z"}}, "Running"
        container = {"name": self._spec["name"], "image": self._spec["image"], "imageID": "", "restartCount": 0}
        address = self._lab.lan(self._host)
        # Never ready, so that only a Service that publishes unready addresses gives the pod a name.
        container |= {"state": state, "ready": False}
        return {"phase": phase, "podIP": address, "podIPs": [{"ip": address}], "containerStatuses": [container]}

    def command(self, argv):
        """What runs `argv` in the container, as its user and with its variables."""
        enter = ("nsenter", f"--target={self._first_process()}", "--all", "--root", f"-S{USER_ID}", f"-G{USER_ID}")
        return [*enter, "env", "-i", "-C", *self._place, *argv]

    def _signal(self, number):
        if self._process and not self.finished:
            with contextlib.suppress(OSError, IndexError):
                if processes.find(pid := self._first_process()):
                    os.kill(pid, number)

    def _first_process(self):
        """It is below nsenter and unshare."""
        pid = self._process.pid
        for _ in range(2):
            pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])
        return pid

    def _collect(self):
        for line in self._process.stdout:
            self.log.append((timestamp(), line))
            self.stream_breaks += BREAK_STREAMS in line
        self._process.wait()
        self.finished = timestamp()

    def _environment(self, fetch):
        env = {}
        for variable in self._spec.get("env", ()):
            source = variable.get("valueFrom", {})
            if "fieldRef" in source:
                table, key = re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", source["fieldRef"]["fieldPath"]).groups()
                env[variable["name"]] = self._pod["metadata"][table][key]
            elif reference := source.get("secretKeyRef"):
                data = _required(fetch, "secrets", reference["name"])["data"]
                env[variable["name"]] = base64.b64decode(data[reference["key"]]).decode()
            else:
                env[variable["name"]] = expand(variable.get("value", ""), env)
        return {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "HOME": "/tmp", **env}

    def _mounts(self, fetch):
        yield f"bind {self._folder}/message {self._spec['terminationMessagePath']}"
        volumes = {volume["name"]: volume for volume in self._pod["spec"]["volumes"]}
        for mount in self._spec["volumeMounts"]:
            if mount["name"].startswith("kube-api-access"):
                continue
            volume, source = volumes[mount["name"]], self._folder / mount["name"]
            source.mkdir(exist_ok=True)
            source.chmod(0o777 if "emptyDir" in volume else 0o755)
            for part in volume.get("projected", {}).get("sources", ()):
                files = _required(fetch, "configmaps", part["configMap"]["name"])
                for name, content in files.get("binaryData", {}).items():
                    (source / name).write_bytes(base64.b64decode(content))
            yield shlex.join(["bind", volume.get("hostPath", {}).get("path", str(source)), mount["mountPath"]])


def _required(fetch, kind, name):
    if found := fetch(kind, name):
        return found
    raise Missing(f'{kind.removesuffix("s")} "{name}" not found')
