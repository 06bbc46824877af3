"""Whether `fanline import follows` keeps its rate and its memory as the file grows tenfold.

Run it as `python -m benchmarks.imports [--quick]`. Each size gets servers of its own.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from fanline.embedded import Embedded
from fanline.processes.environment import as_environment, on_embedded
from fanline.settings import Settings

FANLINE = [sys.executable, "-P", "-m", "fanline"]
FOLLOWS_PER_USER = 20
ALLOWED_SLOWDOWN = 1.5
ALLOWED_MEGABYTES = 150


@dataclass(frozen=True)
class Measurement:
    rows: int
    imported: int
    seconds: float
    peak_megabytes: float

    @property
    def rate(self) -> float:
        return self.rows / self.seconds


def write_follows(path: Path, rows: int) -> None:
    """In random order, the worst for the indexes. A few users get most of the followers."""
    draw = random.Random(rows).random
    users = rows // FOLLOWS_PER_USER
    with path.open("w") as file:
        file.write("follower_id,followee_id\n")
        file.writelines(f"{int(users * draw())},{int(users * draw() ** 3)}\n" for _ in range(rows))


def measure(rows: int) -> Measurement:
    with tempfile.TemporaryDirectory() as directory, Embedded.throwaway() as servers:
        file = Path(directory, "follows.csv")
        write_follows(file, rows)
        environment = os.environ | as_environment(on_embedded(Settings.model_construct(), servers))
        subprocess.run([*FANLINE, "migrate"], env=environment, check=True, capture_output=True)
        command = [*FANLINE, "import", "follows", str(file), "--json"]
        with Path(directory, "summary.json").open("w+") as output:
            started = time.perf_counter()
            importer = subprocess.Popen(command, env=environment, stdout=output)
            # Unlike Popen.wait, it tells this one child's peak memory.
            _, status, usage = os.wait4(importer.pid, 0)
            seconds = time.perf_counter() - started
            importer.returncode = os.waitstatus_to_exitcode(status)
            if importer.returncode:
                sys.exit("The import failed.")
            output.seek(0)
            summary = json.load(output)
    if summary["rows"] != rows or summary["rejected"]:
        sys.exit(f"The import did not account for its {rows:,} rows: {summary}")
    return Measurement(rows, summary["imported"], seconds, usage.ru_maxrss / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the rows")
    small = 100_000 if parser.parse_args().quick else 1_000_000
    results = []
    for rows in (small, 10 * small):
        results.append(result := measure(rows))
        print(
            f"{rows:>10,} rows ({result.imported:,} imported) in {result.seconds:.1f} s: "
            f"{result.rate:,.0f} rows/s, peak memory {result.peak_megabytes:.0f} MB",
            flush=True,
        )
    slowdown = results[0].rate / results[1].rate
    print(f"Ratio of the rates, small to large: {slowdown:.2f} (at most {ALLOWED_SLOWDOWN})")
    if slowdown > ALLOWED_SLOWDOWN or max(r.peak_megabytes for r in results) > ALLOWED_MEGABYTES:
        sys.exit(f"Over the limit of {ALLOWED_SLOWDOWN} times or of {ALLOWED_MEGABYTES} MB.")


if __name__ == "__main__":
    main()
