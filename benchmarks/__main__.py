"""Runs each comparison side by side, and writes tables and plots.

Without --gpu, engines are simulated. Results add up in the output folder: a row that is measured
again replaces the earlier one.
"""

import argparse
import json
import os
import sys
import time
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

from benchmarks.rig import report
from benchmarks.rig.models import is_rehearsal
from benchmarks.rig.report import Check, Figure

SIMULATED, CPU, GPU = "simulated", "CPU", "GPU"
# What each runs on, and the option that it cannot do without.
BENCHMARKS = {
    "overhead": ((SIMULATED, GPU), None),
    "scheduler_cost": ((SIMULATED,), None),
    "growth": ((SIMULATED, GPU), None),
    "ramp": ((SIMULATED, GPU), None),
    "turns": ((SIMULATED, GPU), "mooncake"),
    "light": ((SIMULATED, GPU), None),
    "azure": ((SIMULATED, GPU), "azure"),
    "scaling": ((SIMULATED,), None),
    "handover": ((SIMULATED,), None),
    "hit_rate": ((SIMULATED,), "mooncake"),
    "fairness": ((SIMULATED,), None),
    "stress": ((SIMULATED,), None),
    "sleep_cycle": ((GPU,), None),
    "plugin": ((CPU,), None),
    "keras_decode": ((CPU, GPU), None),
    "gateway": ((CPU,), None),
    "api": ((CPU,), None),
    "cli": ((CPU,), None),
}


class Options(argparse.Namespace):
    def sweep(self, points):
        return self.points or points

    def seeds(self, usual):
        return range(self.seed, self.seed + (self.repeats or usual))

    def plays(self, arm):
        # A real GPU has no unlimited memory, nor room for several emulated peers unless asked.
        if self.arms:
            return any(word in arm for word in self.arms)
        return not self.gpu or arm in (report.OURS, "stock", "static split")


def existing(text):
    if not (path := Path(text)).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return path.absolute()


def positive(kind):
    def number(text):
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return value

    return number


def parse(words):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(BENCHMARKS)}")
    add("--gpu", action="store_true", help="real vLLM with dummy weights")
    add("--out", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    add("--redraw", action="store_true", help="only write tables and plots from results.json")
    add("--mooncake", type=existing, help="the Mooncake conversation trace, as JSON lines")
    add("--overlapping", action="store_true", help="for turns: do not wait for the last answer")
    add("--azure", type=existing, nargs="+", help="Azure LLM inference traces, as CSV")
    add("--peer", type=existing, help="a folder that holds ovg-project/kvcached, for growth")
    add("--router", type=existing, help="the vllm-router program, for gateway")
    add("--model", help="a Hugging Face repository, for plugin and keras_decode")
    add("--points", type=positive(float), nargs="+", help="in place of a benchmark's own sweep")
    add("--arms", nargs="+", metavar="WORD", help="only the contenders with one of these words")
    add("--repeats", type=positive(int))
    add("--seed", type=int, default=0, help="of the first repeat")
    add("--scale", type=positive(float), default=1.0, help="shorten the workloads to this share")
    add("--at-once", type=positive(int), help="simulated GPUs that run side by side")
    add(
        "--no-compile", dest="compile", action="store_false", help="CUDA graphs only, to start fast"
    )
    options = parser.parse_args(words, Options())
    for name in options.names:
        if name not in BENCHMARKS:
            parser.error(f"there is no benchmark {name!r}: choose from {', '.join(BENCHMARKS)}")
        if not options.redraw and (reason := obstacle(name, options)):
            parser.error(f"{name} {reason}")
    return options


def place(name, options):
    return next((each for each in BENCHMARKS[name][0] if (each == GPU) == options.gpu), None)


def obstacle(name, options):
    if not place(name, options):
        return "does not run with --gpu" if options.gpu else "needs --gpu"
    needed = BENCHMARKS[name][1]
    return f"needs --{needed}" if needed and not getattr(options, needed) else None


def load(file):
    return {
        title: [Figure(**row | {"checks": [Check(**c) for c in row["checks"]]}) for row in rows]
        for title, rows in (json.loads(file.read_text()) if file.exists() else {}).items()
    }


def record(file, title, figure):
    results = load(file)
    rows = {(row.measure, row.point): row for row in [*results.get(title, []), figure]}
    results[title] = list(rows.values())
    file.write_text(json.dumps(results, default=asdict))


def publish(file, titles):
    from benchmarks.rig import plots

    results = load(file)
    sections = {
        title: "\n\n".join([f"## {title}", *report.tables(rows)]) for title, rows in results.items()
    }
    file.with_suffix(".md").write_text("\n\n".join(sections.values()) + "\n")
    for title in results if titles is None else titles:
        print(f"\n{sections[title]}\n")
        picture = file.with_name("-".join(title.lower().replace(",", "").split()) + ".png")
        plots.draw(title, results[title], picture)


def set_environment(rehearsal):
    for variable in [each for each in os.environ if "KVCACHED" in each]:
        if not (rehearsal and variable == "KVCACHED_CPU"):
            del os.environ[variable]
    # vLLM reports usage and probes an outside address unless told otherwise.
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")


def main(words=None):
    options = parse(words)
    options.out.mkdir(parents=True, exist_ok=True)
    file, titles = options.out / "results.json", {}
    if options.redraw:
        return publish(file, None)
    rehearsal = options.gpu and is_rehearsal()
    set_environment(rehearsal)
    for name in options.names or BENCHMARKS:
        if reason := obstacle(name, options):
            print(f"Left out: {name} {reason}.")
            continue
        title = f"{name}, {'rehearsal' if rehearsal else place(name, options)}"
        title += f", at {options.scale:g} scale" if options.scale != 1 else ""
        print(title, flush=True)
        began = time.monotonic()
        for figure in import_module(f"benchmarks.{name}").run(options):
            print(report.line(figure), flush=True)
            record(file, title, figure)
            titles[title] = None
        print(f"{name} took {time.monotonic() - began:.0f} s", flush=True)
    publish(file, titles)


if __name__ == "__main__":
    sys.exit(main())
