"""Runs a compiler and keeps its messages beside the object file, for the audit. Internal.

ptxas reports a serialised wgmma as mere information, which an incremental build prints only once.
"""

import subprocess
import sys
from pathlib import Path


def main(command: list[str]) -> int:
    answer = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    Path(command[command.index("-o") + 1] + ".log").write_bytes(answer.stdout)
    sys.stderr.buffer.write(answer.stdout)
    return answer.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
