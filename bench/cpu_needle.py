"""The bundled model's prefill on the CPU. Takes about two minutes on two cores.

python bench/cpu_needle.py
"""

import dataclasses

from cpu_measure import MB, in_fresh_process, print_ratio, run_engine

from hysparse import EngineOptions, _native
from hysparse.options import BUNDLED_MODEL

OPTIONS = EngineOptions(model="needle-4m", device="cpu", reuse="off", threads=2)
K = 1024


def best_seconds(length: int, repeats: int, **changes: object) -> float:
    runs = run_engine(dataclasses.replace(OPTIONS, **changes), length, repeats=repeats)
    return min(run.prefill_seconds for run in runs)


def library_flops_per_second() -> float:
    return _native.measure_limits(OPTIONS.to_native(BUNDLED_MODEL)).flops_per_second


def main() -> None:
    short = best_seconds(128 * K, 2)
    (long,) = run_engine(OPTIONS, K * K)
    useful = _native.estimate_cost(OPTIONS.to_native(BUNDLED_MODEL), K * K).model.demand_flops / long.prefill_seconds
    needed = long.weight_bytes + long.cache_bytes
    library = in_fresh_process(library_flops_per_second)
    exit_and_demand = best_seconds(64 * K, 1, prefill="exit"), best_seconds(64 * K, 2)
    print_ratio("prefill of 1M : of 128k", (long.prefill_seconds, short), "s")
    print_ratio("exit : demand, at 64k", exit_and_demand, "s")
    print_ratio("useful work at 1M : a large product", (useful / 1e9, library / 1e9), "GFLOP/s")
    print_ratio("one thread : two, at 128k", (best_seconds(128 * K, 2, threads=1), short), "s")
    print_ratio("peak at 1M : weights + cache", (long.peak_bytes / MB, needed / MB), "MB")


if __name__ == "__main__":
    main()
