"""Servers on loopback that count requests, and fail on demand."""

import contextlib
import http.client
import http.server
import threading
from urllib.parse import urlsplit

HOP_HEADERS = ("connection", "transfer-encoding", "expect")


class Server(http.server.ThreadingHTTPServer):
    """`fault(method, path)` may return None, or say what goes wrong with the reply.

    That is a status, perhaps with headers as `(429, {...})`; "drop" or "stall" in the middle of the
    body; "flip", which changes one bit; or "lose", which sends nothing of a request that was done.
    """

    request_queue_size = 128

    def __init__(self, handler, upstream=None):
        super().__init__(("127.0.0.1", 0), handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda method, path: None
        self.stalled, self.resumed = threading.Event(), threading.Event()
        self.requests, self.failures = [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, address):
        """Clients hang up, and are killed."""

    def __exit__(self, *error):
        self.resumed.set()
        self.shutdown()
        super().__exit__(*error)

    def downloads(self, word="/part-"):
        """The path and size of each."""
        return [
            (path, size) for verb, path, size in self.requests if verb == "GET" and word in path
        ]

    def fail_each_once(self, fault, method="GET", word="/part-"):
        failed = set()

        def once(verb, path):
            if verb == method and word in path and path not in failed:
                failed.add(path)
                return fault
            return None

        self.fault = once
        return failed


class Proxy(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def ask_upstream(self, method, path, body=None, headers=None):
        upstream = http.client.HTTPConnection(urlsplit(self.server.upstream).netloc)
        with contextlib.closing(upstream):
            upstream.request(method, path, body, headers or {})
            response = upstream.getresponse()
            return response.status, response.getheaders(), response.read()

    def answer(self, body):
        """The status, the headers and the body of a sound reply."""
        headers = {name: v for name, v in self.headers.items() if name.lower() not in HOP_HEADERS}
        return self.ask_upstream(self.command, self.path, body, headers)

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault := self.server.fault(self.command, self.path):
            self.server.failures.append((self.command, self.path))
        if isinstance(fault, int | tuple):
            status, headers = fault if isinstance(fault, tuple) else (fault, {})
            return self.send(status, headers.items(), b"")
        status, headers, data = self.answer(body)
        self.server.requests.append((self.command, self.path, len(data)))
        if fault == "flip":
            middle = len(data) // 2
            data = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
        self.close_connection |= fault in ("drop", "stall", "lose")
        if fault != "lose":
            self.send(status, headers, data, is_cut=fault in ("drop", "stall"))
        if fault == "stall":
            self.server.stalled.set()
            self.server.resumed.wait()

    def send(self, status, headers, data, is_cut=False):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in HOP_HEADERS:
                self.send_header(name, value)
        if "content-length" not in (name.lower() for name, _ in headers):
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if is_cut else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
