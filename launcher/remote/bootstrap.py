"""Getting from a bare login to a running agent.

The remote command is `sh`, which every login shell can start. The script on its stdin finds a Python and runs the
loader. The loader prints a marker line; anything before it is noise from the user's start-up files. The marker says:

    have       the agent follows, in frames
    need       send the bundle's size (8 bytes, big-endian) and the bundle; then the agent follows
    nopython   there is no Python 3.9 or later
    windows    this `sh` is an emulation, so start again with PowerShell
"""

from typing import Literal

BootWord = Literal["have", "need", "nopython", "windows"]
MARKER = b"DDPCTL-BOOT "
PYTHON_FLAGS = ("-I", "-S", "-X", "utf8")

# Run with the bundle's hash as its argument. It has no single quote, so that a shell can hold it in a pair of them.
# The bundle is unpacked, not imported as a zip, so that Python can cache its byte code.
# On Linux a child unpacks it, because a supervisor that is forked from this process would keep the memory for that.
# Imports leave little garbage, so the collector is off until the agent's `main` has done them.
LOADER = """\
import gc, os, sys
if sys.version_info < (3, 9):
    sys.exit(97)
gc.disable()
state = os.path.abspath(os.environ.get("DDPCTL_HOME") or os.path.join(os.path.expanduser("~"), ".ddpctl"))
library = os.path.join(state, "lib", sys.argv[1])
have = os.path.exists(os.path.join(library, "run.py"))
os.write(1, b"\\nDDPCTL-BOOT " + (b"have" if have else b"need") + b"\\n")
def take(size):
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or os._exit(0)
    return data
def unpack():
    import io, shutil, zipfile
    bundle = zipfile.ZipFile(io.BytesIO(take(int.from_bytes(take(8), "big"))))
    os.makedirs(state, 0o700, exist_ok=True)
    draft = library + "." + os.urandom(4).hex()
    try:
        bundle.extractall(draft)
        os.rename(draft, library)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not os.path.exists(os.path.join(library, "run.py")):
            raise
try:
    if not have and sys.platform == "linux":
        child = os.fork()
        if child == 0:
            unpack()
            os._exit(0)
        os.waitpid(child, 0)
        if not os.path.exists(os.path.join(library, "run.py")):
            os._exit(0)
    elif not have:
        unpack()
    sys.path.insert(0, library)
    from launcher.host.agent.main import main
except Exception as error:
    os.write(2, ("cannot set up " + library + ": " + str(error) + "\\n").encode("utf-8", "replace"))
    os._exit(0)
main(library, state)
"""

# One compound command, so that the shell has read all of it before Python takes over stdin.
_SCRIPT = """\
{{
given=$(printf '{given}')
case $given in "~/"*) given=$HOME/${{given#??}};; esac
if [ -n "$WINDIR$SYSTEMROOT" ]; then printf '\\nDDPCTL-BOOT windows\\n'; exit 0; fi
for python in /usr/bin/python3 python3 "$given" /opt/homebrew/bin/python3 /usr/local/bin/python3 python \\
    "$HOME"/.local/bin/python3* "$HOME"/*conda*/bin/python3 "$HOME"/*forge*/bin/python3 /opt/*conda*/bin/python3 \\
    "$HOME"/.venv/bin/python "$HOME"/venv/bin/python /opt/venv/bin/python /usr/bin/python3.[0-9] \\
    /usr/bin/python3.[0-9][0-9] "$HOME"/.pyenv/versions/3*/bin/python "$HOME"/.local/share/uv/python/*/bin/python3 \\
    /Library/Frameworks/Python.framework/Versions/3*/bin/python3
do
    found=$(command -v "$python" 2>/dev/null) || continue
    # Without the developer tools, the python3 of macOS is a stub that opens an installer.
    if [ "$found" = /usr/bin/python3 ] && [ -x /usr/bin/xcode-select ]; then
        /usr/bin/xcode-select -p >/dev/null 2>&1 || continue
    fi
    "$found" {flags} -c '{loader}' {digest}
    code=$?
    if [ $code -eq 0 ] || [ $code -gt 128 ]; then exit 0; fi
done
printf '\\nDDPCTL-BOOT nopython\\n'
exit 0
}}
"""


def shell_script(digest: str, python: str | None) -> bytes:
    """Makes the script for `sh`. `python` is the user's text, so it travels as octal escapes and is never code."""
    given = "".join(f"\\{byte:03o}" for byte in (python or "python3").encode("utf-8", "surrogateescape"))
    return _SCRIPT.format(given=given, flags=" ".join(PYTHON_FLAGS), loader=LOADER, digest=digest).encode()
