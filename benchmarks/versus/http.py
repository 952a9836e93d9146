"""The least that an HTTP client can do: one kept-alive socket, and no parsing but the length."""

import socket

import msgspec


def request(method, path, body=b""):
    head = f"{method} {path} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


class Connection:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._unread = b""

    def post(self, path, fields):
        self.socket.sendall(request("POST", path, msgspec.json.encode(fields)))
        while not (bodies := self.receive()):
            pass
        return msgspec.json.decode(bodies[0])

    def receive(self):
        """Read once, and return the bodies of the responses that are whole."""
        data = self.socket.recv(1 << 16)
        assert data, "the server closed the connection"
        unread, bodies = self._unread + data, []
        while (start := unread.find(b"\r\n\r\n") + 4) >= 4:
            assert unread.startswith(b"HTTP/1.1 2"), unread[:500]
            at = unread.index(b"content-length: ") + len(b"content-length: ")
            end = start + int(unread[at : unread.index(b"\r", at)])
            if end > len(unread):
                break
            bodies.append(unread[start:end])
            unread = unread[end:]
        self._unread = unread
        return bodies

    def close(self):
        self.socket.close()
