"""Feeds kvatlas and NVIDIA Dynamo the same events, checks both, and times them in turns."""

import argparse
import os
import resource
import shutil
from pathlib import Path

from benchmarks.versus.confine import confine
from benchmarks.versus.dynamo import SETTINGS
from benchmarks.versus.ingest import measure_ingest
from benchmarks.versus.placement import measure_placement
from benchmarks.versus.table import print_rows
from benchmarks.versus.workload import BATCHES_PER_S, NODES, load_workload

PARTS = {"placement": (measure_placement, 5), "ingest": (measure_ingest, 3)}  # and their runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="a Python that has ai-dynamo-runtime")
    parser.add_argument("--trace", type=Path, help="in the Mooncake format; by default generated")
    parser.add_argument("--requests", type=positive, help="use only the first so many")
    parser.add_argument("--batches-per-s", type=positive, default=BATCHES_PER_S)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--runs", type=positive)
    parser.add_argument("--every-setting", action="store_true", help="list Dynamo's other figures")
    options = parser.parse_args()
    if not shutil.which(options.python):
        parser.error(f"{options.python} is not a program")
    if options.trace and not options.trace.is_file():
        parser.error(f"{options.trace} is not a file")
    confine()
    # Five systems have 64 engines each, and an engine takes several descriptors.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    workload = load_workload(options.trace, options.requests)
    workload.batches_per_s = options.batches_per_s
    print(
        f"{workload.name}: {workload.changed_blocks:,} blocks stored or removed, "
        f"{workload.held_blocks:,} held by {NODES} nodes; {os.cpu_count()} cores\n",
        flush=True,
    )
    rows = []
    for name in [options.only] if options.only else PARTS:
        measure, runs = PARTS[name]
        rows += measure(workload, options.python, SETTINGS, options.runs or runs)
    print_rows(rows, options.every_setting)


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


if __name__ == "__main__":
    main()
