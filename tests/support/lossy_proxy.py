"""A TCP proxy that loses a reply."""

import contextlib
import socket
import threading


class LossyProxy:
    """Passes everything on, except the server's reply to a message that holds `marker`.

    It then closes the connection or, with `hang`, leaves the client to time out. That happens once.
    """

    def __init__(self, port, marker, hang=False):
        self.to, self.marker, self.hang, self.armed, self.sockets = port, marker, hang, True, []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self.accept, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.close(self.listener, *self.sockets)

    def close(self, *sockets):
        for each in sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                server, doomed = socket.create_connection(("127.0.0.1", self.to)), threading.Event()
                self.sockets += client, server
                for source, sink in ((client, server), (server, client)):
                    threading.Thread(
                        target=self.pipe, args=(source, sink, doomed, source is client), daemon=True
                    ).start()

    def pipe(self, source, sink, doomed, from_client):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if from_client and self.armed and self.marker in data:
                    self.armed = False
                    doomed.set()
                if from_client or not doomed.is_set():
                    sink.sendall(data)
                elif not self.hang:
                    break
        self.close(source, sink)
