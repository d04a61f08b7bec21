"""The kubelet's side of `kubectl exec`: version 5 of the channel protocol, over a WebSocket.

A message's first byte is its channel: 0 to 2 are the standard streams, 3 carries the exit status, and 255 closes one.
"""

import contextlib
import json
import select
import ssl
import subprocess
import threading

from wsproto import ConnectionType, WSConnection, events

PROTOCOL = "v5.channel.k8s.io"


def serve_exec(request, command):
    """`request` is the HTTP handler that has read the request's headers."""
    connection, sending = request.connection, threading.Lock()
    websocket = WSConnection(ConnectionType.SERVER)
    websocket.initiate_upgrade_connection([(k.encode(), v.encode()) for k, v in request.headers.items()], request.path)
    list(websocket.events())
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0)

    def send(event):
        with sending, contextlib.suppress(Exception):
            connection.sendall(websocket.send(event))

    def pump(number, stream):
        while data := stream.read(2**15):
            send(events.BytesMessage(bytes([number]) + data))

    def finish():
        errors = threading.Thread(target=pump, args=(2, process.stderr), daemon=True)
        errors.start()
        pump(1, process.stdout)
        errors.join(1)
        send(events.BytesMessage(b"\3" + json.dumps(_status(process.wait())).encode()))
        send(events.CloseConnection(1000))

    send(events.AcceptConnection(subprotocol=PROTOCOL))
    threading.Thread(target=finish, daemon=True).start()
    with contextlib.suppress(OSError, ValueError), process.stdin:
        for message in _messages(connection, websocket, sending, send):
            if message[:1] == b"\0":
                process.stdin.write(message[1:])
            elif message == b"\xff\0":
                process.stdin.close()


def _messages(connection, websocket, sending, send):
    message = b""
    while data := _receive(connection, sending):
        websocket.receive_data(data)
        for event in websocket.events():
            if isinstance(event, events.Ping):
                send(event.response())
            elif isinstance(event, events.CloseConnection):
                return
            elif isinstance(event, events.BytesMessage):
                message += event.data
                if event.message_finished:
                    yield message
                    message = b""


def _receive(connection, sending):
    """A TLS socket must not be read and written at once, so the wait for data happens outside the lock."""
    while True:
        if not connection.pending():
            select.select([connection], [], [])
        with sending:
            connection.setblocking(False)
            try:
                return connection.recv(2**16)
            except ssl.SSLWantReadError:
                pass
            finally:
                connection.settimeout(60)


def _status(code):
    if code == 0:
        return {"status": "Success"}
    details = {"causes": [{"reason": "ExitCode", "message": str(code % 256)}]}
    return {"status": "Failure", "reason": "NonZeroExitCode", "details": details}
