"""Python processes that start with torch imported, and none of our code. To import it takes longer than most runs."""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent
multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.utils.tensorboard"])  # an optimiser imports the first


def run_script(argv, env, cwd, log):
    with open(log, "ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    given = [str(Path(argv[0]).parent), *env.get("PYTHONPATH", "").split(os.pathsep)]
    installed = [path for path in sys.path if path and Path(path) not in (TESTS, TESTS.parent)]
    sys.argv, sys.path = argv, [*filter(None, given), *installed]
    runpy.run_path(argv[0], run_name="__main__")


class Popen:
    """As much of subprocess's as runs `python SCRIPT ...` with all its output added to one file."""

    def __init__(self, command, stdout, env=os.environ, cwd=".", **_):
        argv = [str(word) for word in command[1:]]
        self.process = multiprocessing.Process(target=run_script, args=(argv, dict(env), cwd, stdout.name))
        self.process.start()

    def poll(self):
        return self.process.exitcode

    def wait(self):
        self.process.join()
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.process.pid, number)
