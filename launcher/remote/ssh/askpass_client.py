"""The program that ssh runs as SSH_ASKPASS. It passes the question to the ddpctl that started ssh."""

import json
import os
import socket
import sys


def main() -> int:
    path, question = sys.argv[1], " ".join(sys.argv[2:])
    request = [os.environ.get("DDPCTL_LOGIN"), question, os.environ.get("SSH_ASKPASS_PROMPT", "")]
    try:
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(path)
            link.sendall(json.dumps(request).encode() + b"\n")
            answer = json.loads(link.makefile("rb").readline())
    except (OSError, ValueError):
        return 1
    if answer is None:
        return 1
    sys.stdout.buffer.write(os.fsencode(answer) + b"\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
