"""Error texts that mean "another rank went first"."""

PEER_GONE = (
    "Connection closed by peer",
    "Connection reset by peer",
    "Failed to recv, got 0 bytes",
    "Connection was likely closed",
    "Broken pipe",
    "remote process exited",
    "connection to the C10d store has failed",
    "[ring] Too many send/recv errors",
    "gloo/transport/tcp/pair.cc",
    "Remote RPC server crashed",  # llama-server, when a worker has gone
)
PEER_SILENT = (
    "Watchdog caught collective operation timeout",
    "Timed out waiting",
    "Timed out after",
    "wait timeout after",
    "failed to pass monitoredBarrier",
    "client socket has timed out",
)


# Gloo raises these in the same file as it does for a lost peer.
OTHER_SIZE = ("op.preamble.length <= op.nbytes", "Received data size doesn't match expected size")


def got_another_size(text: str) -> bool:
    return any(sign in text for sign in OTHER_SIZE)


def lost_a_peer(text: str) -> bool:
    return any(sign in text for sign in PEER_GONE) and not got_another_size(text)


def waited_for_a_peer(text: str) -> bool:
    return any(sign in text for sign in PEER_SILENT)


def is_victim(text: str) -> bool:
    return lost_a_peer(text) or waited_for_a_peer(text)
