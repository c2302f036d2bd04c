"""A stand-in for the hub on a test host's loopback, with one private model.

Arguments: its folder, its token, and optionally a port.
"""

import hashlib
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

PORT = 8900
MODEL, COMMIT = "owner/private", "c0ffee00" * 5


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._send_headers()

    def do_GET(self):
        self.wfile.write(self._send_headers())

    def _send_headers(self):
        is_admitted = self.headers["Authorization"] == f"Bearer {sys.argv[2]}"
        body = _content(urlsplit(self.path).path) if is_admitted else b""
        self.send_response(200 if is_admitted else 401)
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", _digest(body))
        self.end_headers()
        return body


def _content(path):
    files = {file.name: file.read_bytes() for file in Path(sys.argv[1]).iterdir()}
    if "/resolve/" in path:
        return files[path.rpartition("/")[2]]
    tree = [{"type": "file", "path": name, "size": len(data), "oid": _digest(data)} for name, data in files.items()]
    return json.dumps(tree if "/tree/" in path else {"id": MODEL, "sha": COMMIT}).encode()


def _digest(data):
    return hashlib.sha1(data).hexdigest()


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", int(sys.argv[3]) if sys.argv[3:] else PORT), Hub) as server:
        print("listening on", server.server_port, flush=True)
        server.serve_forever()
