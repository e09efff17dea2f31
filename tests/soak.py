"""Mixed calls from several threads, among resizes of the pool, forks and releases. Linux only.

    python tests/soak.py [--calls 100000]

Fails on a wrong result, a hang, or growth in memory or threads.
"""

import argparse
import faulthandler
import functools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from pool_support import forked, resident_megabytes, worker_ids
from small_network import image, network

import blockdnn as bd

CALLERS = 4
MOST_THREADS = 5
ROUNDS = 10
ROUND_SECONDS = 100
GROWTH_MEGABYTES = 20


class Soak:
    def __init__(self):
        self.net = network()
        self.weights = {name: np.array(tensor) for name, tensor in self.net.state_dict().items()}
        self.graphs = [bd.compile(self.net, mem_policy=policy) for policy in ("keep", "free")]
        images = [image(side, batch) for side in (4, 9, 16, 23, 40) for batch in (1, 2)]
        with bd.threads(1):
            self.cases = [(x, self.graphs[0](x)) for x in images]

    def call(self, chance):
        graph, (x, expected) = chance.choice(self.graphs), chance.choice(self.cases)
        right = functools.partial(np.array_equal, expected)

        def direct():
            return right(graph(x))

        def scoped():
            with bd.threads(chance.randint(1, MOST_THREADS)):
                return direct()

        def after(action):
            action()
            return direct()

        shares = {
            direct: 600,
            scoped: 200,
            lambda: right(graph.submit(x).result()): 100,
            lambda: all(bd.Engine.dnn_computing.invoke_and_wait([direct, scoped])): 60,
            lambda: after(lambda: bd.set_num_threads(chance.randint(1, MOST_THREADS))): 25,
            lambda: after(graph.release): 10,
            lambda: after(lambda: self.net.load_state_dict(self.weights)): 3,
            lambda: forked(lambda: direct() and right(graph.submit(x).result())) == 0: 2,
        }
        [action] = chance.choices(list(shares), list(shares.values()))
        assert action(), f"wrong result for shape {x.shape} from line {action.__code__.co_firstlineno}"

    def run(self, calls, seed):
        chance = random.Random(seed)
        for _ in range(calls):
            self.call(chance)


def main(calls):
    soak, megabytes = Soak(), []
    each = -(-calls // (ROUNDS * CALLERS))
    with ThreadPoolExecutor(CALLERS) as callers:
        for number in range(ROUNDS):
            faulthandler.dump_traceback_later(ROUND_SECONDS + each * CALLERS / 100, exit=True)
            list(callers.map(functools.partial(soak.run, each), range(number * CALLERS, (number + 1) * CALLERS)))
            megabytes.append(resident_megabytes())
            threads = len(os.listdir("/proc/self/task"))
            print(f"{(number + 1) * each * CALLERS} calls, {megabytes[-1]:.1f} MB, {threads} threads", flush=True)
    faulthandler.cancel_dump_traceback_later()
    assert megabytes[-1] - megabytes[1] < GROWTH_MEGABYTES, "memory grew"
    assert len(worker_ids()) < MOST_THREADS, "the pool grew"
    print("ok")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=100_000)
    main(parser.parse_args().calls)
