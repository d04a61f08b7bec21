"""Runs commands in parallel on the controller, so that entering its namespace is not timed."""

import json
import os
import resource
import subprocess
import sys
import time

commands, output, open_files = json.loads(sys.argv[1])
if open_files:
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
with open(output, "wb") as file:
    began = time.perf_counter()
    running = [subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file) for command in commands]
    ends = [os.wait4(process.pid, 0) for process in running]
    seconds = time.perf_counter() - began
print(json.dumps([seconds, max(usage.ru_maxrss for _, _, usage in ends) * 1024]))
sys.exit(any(status for _, status, _ in ends))
