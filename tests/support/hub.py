"""A stand-in on loopback for the Hugging Face hub. It serves one folder under any repository's name."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "0123456789abcdef0123456789abcdef01234567"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        if re.fullmatch(r"/api/models/[^/]+/[^/]+/tree/(main|" + COMMIT + ").*", path):
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files.items()
            ]
            self._reply(200, json.dumps(listing).encode())
        elif found := re.fullmatch(r"/api/models/([^/]+/[^/]+)(/revision/.*)?", path):
            siblings = [{"rfilename": name} for name in files]
            self._reply(200, json.dumps({"id": found[1], "sha": self.server.described, "siblings": siblings}).encode())
        elif (found := re.fullmatch(r"/[^/]+/[^/]+/resolve/[^/]+/(.+)", path)) and found[1] in files:
            self._send_file(found[1])
        else:
            self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _send_file(self, name):
        data = self.server.files[name]
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self._reply(206, data[int(span[1]) : int(span[2]) + 1])
            return
        if self.command == "GET":
            self.server.downloads.append(name)
        self._reply(200, data, {"ETag": f'"{_oid(data)}"'})

    def _reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _oid(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def serving_as_hub(folder):
    """Yields a server with a `url`, and with `downloads`: the names of the files that were fetched whole.

    Set its `described` to have it name a commit that it does not hold, as a mirror can.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        server.url, server.downloads = f"http://127.0.0.1:{server.server_port}", []
        server.described = COMMIT
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
