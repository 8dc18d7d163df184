"""A trainer that is interrupted once at every place in `submit()` where a signal can be handled.

CPython runs a signal's handler when a function starts and when a built-in one has returned, and a
profile function is called at just those places. Prints what it found, as JSON.
"""

import faulthandler
import gc
import json
import sys

import torch

from offramp import Exporter


class Scaled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def main(run):
    model, x = Scaled(4, 3, bias=False), torch.ones(2, 4)
    exporter = Exporter(run=run)
    visited, damage, errors = set(), [], []

    def submit(step):
        faulthandler.dump_traceback_later(100, exit=True)
        torch.nn.init.constant_(model.weight, step)
        return exporter.submit(model, x, step=step, formats=["onnx"])

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and _is_inside_submit(frame):
            caller = frame.f_back
            place = event, frame.f_code, frame.f_lasti, caller.f_code, caller.f_lasti
            if place not in visited:
                visited.add(place)
                raise KeyboardInterrupt

    with Exporter(run=f"{run}-imports") as other:  # Python's own imports are not safe from Ctrl-C.
        other.submit(model, x, formats=["onnx"]).cancel()
    sys.unraisablehook = lambda _: None
    for step in range(10**6):
        before = len(visited)
        sys.setprofile(interrupt)
        try:
            submit(step)
        except KeyboardInterrupt as error:
            errors.append(error)  # As a notebook does, which keeps the frames alive.
        finally:
            sys.setprofile(None)
        if not (gc.isenabled() and torch.is_grad_enabled()):
            damage.append(repr(errors[-1].__traceback__.tb_next.tb_next.tb_frame))
            gc.enable()
            torch.set_grad_enabled(True)
        if len(visited) == before:
            break
    exporter.close()
    print(json.dumps({"places": len(visited), "damage": damage, "last": step}))


def _is_inside_submit(frame):
    while frame is not None and frame.f_code is not Exporter.submit.__code__:
        frame = frame.f_back
    return frame is not None


if __name__ == "__main__":
    main(sys.argv[1])
