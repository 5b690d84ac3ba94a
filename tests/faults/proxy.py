"""A TCP proxy that breaks every HTTP exchange that passes through it."""

import re
import socket
import socketserver
import threading
from contextlib import suppress


class Proxy(socketserver.ThreadingTCPServer):
    """`lose_reply` forwards a request and drops its answer; `cut_upload` forwards half of the body.

    `broken` holds the head of each request, with the status line that the server gave it, if any.
    """

    def __init__(self, port, mode):
        super().__init__(("127.0.0.1", 0), _Exchange)
        self.target = port
        self.mode = mode
        self.broken = []
        self.port = self.server_address[1]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Exchange(socketserver.StreamRequestHandler):
    timeout = 60

    def handle(self):
        head = b""
        proxy = self.server
        with (
            suppress(OSError),
            socket.create_connection(("127.0.0.1", proxy.target), self.timeout) as upstream,
        ):
            while (line := self.rfile.readline()).strip():
                head += line
            length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
            body = self.rfile.read(int(length[1]) if length else 0)
            if proxy.mode == "cut_upload":
                upstream.sendall(head + b"\r\n" + body[: len(body) // 2])
                proxy.broken.append((head, b""))
            else:
                upstream.sendall(head + b"\r\n" + body)
                proxy.broken.append((head, upstream.recv(12)))
