"""The gateway behind `serve --http`. Its argument is a listening socket; its orders are a line of JSON on stdin."""

import json
import socket
import sys
import threading
from pathlib import Path

from tprank.gateway.server import create_app, serve

orphaned = threading.Event()


def wait_for_the_end() -> None:
    while stdin.read(1):
        pass
    orphaned.set()


stdin = sys.stdin.buffer.raw  # type: ignore[union-attr]  # a buffer's lock would block the interpreter's exit
if line := stdin.readline():
    orders = json.loads(line)
    threading.Thread(target=wait_for_the_end, daemon=True).start()
    app = create_app([Path(orders["target"])], orders["key"], None, orders["origins"])
    serve(socket.socket(fileno=int(sys.argv[1])), app, orphaned)
