"""HTTP by hand, for what a client library will not do: stall, stop half-way or lie about a length."""

import json
import socket
from http.client import HTTPResponse

BINARY = {"Content-Type": "application/vnd.safetensors"}


def head(method, path, length=None, headers=()):
    fields = {"Host": "localhost", **({} if length is None else {"Content-Length": length}), **dict(headers)}
    lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
    return "\r\n".join(lines).encode()


class Wire:
    """A connection whose receive buffer is small, so that a reply which is not read stays in the server."""

    def __init__(self, server, data=b""):
        self.socket = socket.socket()
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        self.socket.settimeout(60)
        self.socket.connect(("127.0.0.1", server.port))
        self.send(data)

    def send(self, data):
        self.socket.sendall(data)

    def response(self):
        """The next response, with its body still unread."""
        response = HTTPResponse(self.socket)
        response.begin()
        return response

    def answer(self):
        response = self.response()
        body = response.read()
        return response.status, json.loads(body) if body else None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
