import argparse
import json
import logging
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.invariants import check, check_on_workers, describe


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description="Check a range of seeds.")
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int, nargs="?", default=1)
    parser.add_argument("--workers", action="store_true", help="on several workers, which crash and pause")
    parser.add_argument("--show", type=int, default=3, help="how many failures to print in full")
    parser.add_argument("--safe", type=argparse.FileType("w"), help="list here the seeds that succeeded safely")
    options = parser.parse_args()
    seeds, kinds, safe, failed = range(options.first, options.first + options.count), Counter(), [], 0
    with ProcessPoolExecutor(initializer=logging.disable) as pool:
        results = pool.map(check_on_workers if options.workers else check, seeds, chunksize=50)
        for seed, result in zip(seeds, results, strict=True):
            kinds.update({re.sub(r"\[.*\]|\d+", "N", problem) for problem in result.problems})
            failed += bool(result.problems)
            if result.problems and failed <= options.show:
                print(describe(seed, result, options.workers), end="\n\n", flush=True)
            if result.succeeded and not result.problems:
                safe.append(seed)
    good = "ended with nothing left to send" if options.workers else "made all their writes before any replay"
    print(f"{len(seeds)} seeds: {failed} failed, {len(safe)} {good}")
    for kind, count in kinds.most_common():
        print(f"{count:8} {kind}")
    if options.safe:
        json.dump(safe, options.safe)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
