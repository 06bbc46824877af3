"""A loopback server that a handler depends on, and that misbehaves on request."""

import socket
import struct
import threading
import time
from collections import Counter
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return unused.getsockname()[1]


class Dependency(ThreadingTCPServer):
    """`fault` is None, "hang", "drop", "reset", "cut", "limit" or a reply's code.

    Over HTTP, the path `/as/FAULT` meets that fault alone.
    """

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, protocol="http"):
        super().__init__(("127.0.0.1", 0), {"http": _Http, "smtp": _Smtp}[protocol])
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.fault = None
        self.retry_after = None
        self.per_second = Counter()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def is_over_limit(self):
        """It allows two calls a second."""
        self.per_second[second := int(time.time())] += 1
        return self.per_second[second] > 2


class _Misbehaving(StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            self.converse()

    def breaks_off(self, fault):
        if fault == "hang":
            self.rfile.read()  # Until the client gives up.
        elif fault == "reset":
            self.request.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.request.close()
        return fault in ("hang", "drop", "reset")


class _Http(_Misbehaving):
    def converse(self):
        request = self.rfile.readline().decode()
        while self.rfile.readline().strip():
            pass
        fault = request.partition("/as/")[2].split(" ")[0].split("/")[0] or self.server.fault
        if self.breaks_off(fault):
            return
        if fault == "limit":
            fault = 429 if self.server.is_over_limit() else None
        status = fault if str(fault).isdigit() else 200
        head = [f"HTTP/1.1 {status} Reply", "Connection: close"]
        head.append(f"Content-Length: {99 if fault == 'cut' else 0}")
        if self.server.retry_after:
            head.append(f"Retry-After: {self.server.retry_after}")
        self.wfile.write("\r\n".join([*head, "", ""]).encode())


class _Smtp(_Misbehaving):
    def converse(self):
        fault = self.server.fault
        if self.breaks_off(fault):
            return
        self.wfile.write(b"421 Closing\r\n" if fault == 421 else b"220 Ready\r\n")
        for line in self.rfile if fault != 421 else ():
            verb = line[:4].upper()
            if verb == b"DATA":
                self.wfile.write(b"354 Go on\r\n")
                while self.rfile.readline() not in (b".\r\n", b""):
                    pass
            code = fault if verb == b"RCPT" and fault else 221 if verb == b"QUIT" else 250
            self.wfile.write(f"{code} Reply\r\n".encode())
