"""Options of the benchmarks, and the table of ratios that ends a run."""

import gc
import statistics
import time
from collections import defaultdict
from pathlib import Path

import pytest

import blockdnn as bd
from blockdnn.text import table

WORST_LISTED = 10  # of a group that is too long to list
figures = defaultdict(lambda: defaultdict(dict))  # group -> case -> engine -> figure, of which less is better
scores = defaultdict(lambda: defaultdict(dict))  # likewise, for figures that make no ratio


def pytest_addoption(parser):
    group = parser.getgroup("blockdnn")
    group.addoption("--threads", default="1,2", help="thread counts, such as 1,2,4 (default: 1,2)")
    group.addoption("--batch", type=int, default=1, help="images in a batch (default: 1)")
    group.addoption("--size", type=int, help="image side of whole networks (default: each one's usual size)")
    group.addoption("--timm", help="names of timm networks for test_other_networks.py, with commas")
    group.addoption("--large", action="store_true", help="also put a 24-megapixel image through the U-Net")
    group.addoption("--chart", type=Path, help="draw the ratios of the networks into this image file")
    group.addoption("--photos", type=Path, help="a folder of photos named <class index>_*, to calibrate and score on")
    cache = Path.home() / ".cache" / "blockdnn-bench"
    group.addoption("--models", type=Path, default=cache, help=f"where networks are exported to (default: {cache})")


def pytest_generate_tests(metafunc):
    if "thread_count" in metafunc.fixturenames:
        counts = [int(count) for count in metafunc.config.getoption("threads").split(",")]
        metafunc.parametrize("thread_count", counts, ids=lambda count: f"{count}t", indirect=True)


@pytest.fixture
def thread_count(request):
    """Each count from --threads, set for blockdnn and PyTorch."""
    import torch

    before = bd.get_num_threads()
    bd.set_num_threads(request.param)
    torch.set_num_threads(request.param)
    yield request.param
    bd.set_num_threads(before)


@pytest.fixture
def models(request):
    return request.config.getoption("models")


@pytest.fixture
def record(thread_count):
    """`record(group, case, engine, figure)` enters a figure in the table of ratios."""

    def enter(group, case, engine, figure):
        figures[f"{group}, threads: {thread_count}"][case][engine] = figure

    return enter


@pytest.fixture
def record_count():
    """`record_count(group, case, figure)` enters a figure of ours that depends on no thread count."""
    return lambda group, case, figure: figures[group][case].update(blockdnn=figure)


@pytest.fixture
def score():
    """`score(group, case, {column: figure})` enters figures in a plain table."""
    return lambda group, case, row: scores[group][case].update(row)


@pytest.fixture
def measure(benchmark, record):
    """`measure(group, case, engine, call)` times `call`, enters its median and returns its result."""

    def run(group, case, engine, call):
        gc.collect()  # ends the previous engine and its threads
        time.sleep(0.05)  # threads that outlive their engine stop spinning
        call()
        benchmark.group = f"{group}: {case}"
        result = benchmark(call)
        if benchmark.stats:
            record(f"{group} (ms)", case, engine, benchmark.stats["median"] * 1e3)
        return result

    return run


@pytest.hookimpl(wrapper=True)
def pytest_terminal_summary(terminalreporter):
    result = yield
    for group, cases in figures.items():
        terminalreporter.section(group)
        terminalreporter.line(ratio_table(cases))
    for group, cases in scores.items():
        columns = list(dict.fromkeys(column for row in cases.values() for column in row))
        rows = [(case, *(f"{row[x]:.1f}" if x in row else "" for x in columns)) for case, row in cases.items()]
        terminalreporter.section(group)
        terminalreporter.line(table([("", *columns), *rows]))
    if path := terminalreporter.config.getoption("chart"):
        draw_chart(path, {group: ratios_of(cases) for group, cases in figures.items() if group.startswith("networks")})
    return result


def draw_chart(path, groups):
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(groups)
    for index, (group, ratios) in enumerate(groups.items()):
        places = [row + index * height for row in range(len(ratios))]
        axes.bar_label(
            axes.barh(places, list(ratios.values()), height, label=group.split(", ")[-1]), fmt="%.2f", size=8
        )
        axes.set_yticks([row + 0.4 - height / 2 for row in range(len(ratios))], [case.split()[0] for case in ratios])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("speed-up over the fastest peer")
    figure.legend(loc="outside upper right", ncols=len(groups))
    figure.savefig(path)


def ratios_of(cases):
    """The best peer's figure over ours: above 1, blockdnn is ahead."""
    return {
        case: min(figure for engine, figure in row.items() if engine != "blockdnn") / row["blockdnn"]
        for case, row in cases.items()
        if "blockdnn" in row and len(row) > 1
    }


def ratio_table(cases):
    engines = list(dict.fromkeys(engine for row in cases.values() for engine in row))
    ratios = ratios_of(cases)
    shorten = len(ratios) > 3 * WORST_LISTED
    rows = [(f"worst {WORST_LISTED} of {len(ratios)}" if shorten else "", *engines, "ratio")]
    for case in sorted(ratios, key=ratios.get)[:WORST_LISTED] if shorten else cases:
        cells = (f"{cases[case][engine]:.4g}" if engine in cases[case] else "" for engine in engines)
        rows.append((case, *cells, f"{ratios[case]:.2f}x" if case in ratios else ""))
    if len(ratios) > 1:
        rows.append(("geometric mean", *[""] * len(engines), f"{statistics.geometric_mean(ratios.values()):.2f}x"))
    return table(rows)
