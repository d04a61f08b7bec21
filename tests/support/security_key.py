"""An ssh agent that holds one FIDO key, with the token emulated as OpenSSH's PROTOCOL.u2f describes it.

python security_key.py SOCKET PUBLIC_KEY_FILE
"""

import base64
import hashlib
import socket
import struct
import sys
import threading
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

KIND, APPLICATION = b"sk-ssh-ed25519@openssh.com", b"ssh:"
FAILURE, LIST, LISTED, SIGN, SIGNED = (bytes([number]) for number in (5, 11, 12, 13, 14))
TOUCHED = struct.pack(">BI", 1, 1)  # the flag for the user's presence, and the use counter


def strings(*values):
    return b"".join(struct.pack(">I", len(value)) + value for value in values)


def reply(request, key, blob):
    if request[:1] == LIST:
        return LISTED + struct.pack(">I", 1) + strings(blob, b"")
    if request[:1] == SIGN:
        data = request[1 + len(strings(blob)) + 4 : -4]
        signature = key.sign(hashlib.sha256(APPLICATION).digest() + TOUCHED + hashlib.sha256(data).digest())
        return SIGNED + strings(strings(KIND, signature) + TOUCHED)
    return FAILURE


def serve(link, key, blob):
    with link, link.makefile("rb") as incoming:
        while size := incoming.read(4):
            link.sendall(strings(reply(incoming.read(int.from_bytes(size)), key, blob)))


def main(address, public_key_file):
    key = Ed25519PrivateKey.generate()
    blob = strings(KIND, key.public_key().public_bytes_raw(), APPLICATION)
    listener = socket.create_server(address, family=socket.AF_UNIX)
    Path(public_key_file).write_bytes(KIND + b" " + base64.b64encode(blob))
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0], key, blob)).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
