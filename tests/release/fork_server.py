"""Imports the `tprank` command once, and runs it in a fork for each line of stdin. Most commands are mostly imports.

A line is JSON: arguments, variables, a working directory, seconds, and the files for stdin, stdout and stderr. The
answer is a line with the exit status.
"""

import json
import os
import signal
import sys
from importlib.metadata import entry_points


def main():
    command = entry_points(group="console_scripts")["tprank"].load()
    for line in sys.stdin:
        arguments, variables, directory, seconds, files = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        for descriptor, file in enumerate(files):
            os.dup2(os.open(file, os.O_RDWR), descriptor)
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(variables)
        signal.alarm(seconds)
        sys.argv = ["tprank", *arguments]
        sys.exit(command())


if __name__ == "__main__":
    main()
