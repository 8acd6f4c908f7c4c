"""Runs stages in a worker, which is replaced when one breaks or hangs: a CUDA error spoils its whole process."""

import gc
import multiprocessing
import time
import traceback
from pkgutil import resolve_name

STAGE_SHARE = 0.3  # of the whole time, for any one stage


class Skipped(Exception):
    pass


def run(source, options, path, seconds):
    """`source` names a function from the options to (name, stage) pairs. Returns whether every stage could pass.

    A stage returns its result as text. What it sets on the options, later stages see.
    """
    deadline, done, passed = time.monotonic() + seconds, 0, True

    def write(line):
        print(line, flush=True)
        with open(path, "a", encoding="utf-8") as file:
            print(line, file=file)

    names, worker, context = None, None, multiprocessing.get_context("spawn")

    def stop():
        worker.kill()
        worker.join()

    def receive(patience):
        if not results.poll(max(min(patience, deadline - time.monotonic()), 0)):
            return "FAILED", "it ran out of time", None
        try:
            return results.recv()
        except EOFError:
            worker.join(5)
            return "FAILED", f"its process ended with code {worker.exitcode}", None

    try:
        while names is None or (done < len(names) and time.monotonic() < deadline):
            if worker is None:
                results, sender = context.Pipe(duplex=False)
                worker = context.Process(target=_work, args=(source, options, done, sender))
                worker.start()
                sender.close()
                status, listed, _ = receive(seconds)
                if status == "FAILED":
                    write(f"FAILED   start: {listed}")
                    passed = False
                    break
                names = listed
            start = time.monotonic()
            status, text, changed = receive(STAGE_SHARE * seconds)
            write(f"{status:8} {names[done]}: {text} [{time.monotonic() - start:.0f} s]")
            done, passed, options = done + 1, passed and status != "FAILED", changed or options
            if changed is None:
                stop()
                worker = None
    finally:
        if worker and worker.pid:
            worker.join(5)
            stop()
    for name in (names or [])[done:]:
        write(f"not run  {name}")
    return passed and done == len(names)


def _work(source, options, first, results):
    try:
        stages = resolve_name(source)(options)
    except Exception as error:
        traceback.print_exc()
        results.send(("FAILED", _described(error), None))
        return
    gc.freeze()
    results.send(("ok", [name for name, _ in stages], None))
    for _, stage in stages[first:]:
        try:
            results.send(("ok", stage(), options))
        except Skipped as reason:
            results.send(("skipped", str(reason), options))
        except Exception as error:
            traceback.print_exc()
            results.send(("FAILED", _described(error), options if isinstance(error, AssertionError) else None))
        gc.collect()


def _described(error):
    return " ".join(f"{type(error).__name__}: {error}".split())
