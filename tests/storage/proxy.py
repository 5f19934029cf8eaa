"""Servers on loopback that count requests, and fail on demand."""

import contextlib
import http.client
import http.server
import threading
from urllib.parse import urlsplit

HOP_HEADERS = ("connection", "transfer-encoding", "expect")


class Server(http.server.ThreadingHTTPServer):
    """`fault(method, path)` may return "503", "drop" (mid-body), "stall" or None."""

    request_queue_size = 128

    def __init__(self, handler, upstream=None):
        super().__init__(("127.0.0.1", 0), handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda method, path: None
        self.stalled, self.resumed = threading.Event(), threading.Event()
        self.requests = []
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

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        if fault == "503":
            self.send_response(503)
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        headers = {name: v for name, v in self.headers.items() if name.lower() not in HOP_HEADERS}
        upstream = http.client.HTTPConnection(urlsplit(self.server.upstream).netloc)
        with contextlib.closing(upstream):
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            data = response.read()
        self.server.requests.append((self.command, self.path, len(data)))
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in HOP_HEADERS:
                self.send_header(name, value)
        if response.getheader("Content-Length") is None:
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[: len(data) // 2] if fault else data)
        self.close_connection |= bool(fault)
        if fault == "stall":
            self.server.stalled.set()
            self.server.resumed.wait()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward
