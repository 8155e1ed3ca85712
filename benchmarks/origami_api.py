"""The cost of a selection through Origami's API, beside `kg.select`'s for the same card. Needs no GPU."""

import itertools
import random
import statistics
import time

import kirigemm as kg
import kirigemm.compat.origami as origami


def median_us(function, arguments):
    function(arguments[0])  # the first call counts each config's work
    times = []
    for argument in arguments[1:]:
        start = time.thread_time()
        function(argument)
        times.append(time.thread_time() - start)
    return statistics.median(times) * 1e6


def main():
    hardware, sides, configs = origami.get_hardware_for_device("mi300x"), (16, 32, 64, 128, 256), []
    for tile in itertools.product(sides, sides, (*sides, 512)):
        config = origami.config_t()
        config.mt, config.mi, config.occupancy = origami.dim3_t(*tile), origami.dim3_t(16, 16, 16), 1
        configs.append(config)
    chance = random.Random(0)
    shapes = [[chance.randint(1, 8192) for _ in range(3)] for _ in range(301)]
    ours_us = median_us(lambda sizes: kg.select(kg.Problem(*sizes), "mi300x"), shapes)
    theirs_us = median_us(lambda sizes: origami.select_config_mnk(*sizes, hardware, configs), shapes)
    print(f"{len(configs)} configs: {theirs_us:.0f} us a shape, {theirs_us / ours_us:.1f} times kg.select's")


if __name__ == "__main__":
    main()
