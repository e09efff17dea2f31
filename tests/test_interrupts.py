"""Ctrl-C during an operator that runs on NumPy."""

import os
import signal
import threading

import numpy as np
import pytest
from graph_support import Sketch

import blockdnn as bd
from blockdnn.engine import evaluate, ops
from blockdnn.engine.ops import indexing


@pytest.fixture(autouse=True)
def treat_all_operators_as_large(monkeypatch):
    monkeypatch.setattr(evaluate, "MAX_INLINE_ELEMENTS", 0)
    with bd.threads(2):
        yield


def test_interrupt_does_not_wait_for_the_operator(monkeypatch):
    builder, x = Sketch(0), np.arange(16).reshape(4, 4)
    source = builder.input(x)
    graph = builder.graph(builder.add(ops.MatMul(), source, source))
    release, finished = threading.Event(), threading.Event()

    def block_like_numpy(*_):
        """With SIGINT blocked, the wait is as deaf to it as a loop in C."""
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            os.kill(os.getpid(), signal.SIGINT)
            release.wait(30)
        finally:
            finished.set()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ops.MatMul, "reference", block_like_numpy)
        graph(x)
    assert not finished.is_set()
    np.testing.assert_array_equal(graph(x), x @ x)
    release.set()
    assert finished.wait(30)


def test_limit_of_one_starts_no_thread(monkeypatch):
    monkeypatch.setattr(ops.MatMul, "reference", lambda *_: np.array(threading.get_ident()))
    with bd.threads(1):
        assert evaluate.reference(ops.MatMul(), [np.zeros(1)] * 2) == [threading.get_ident()]


def test_error_reaches_the_caller():
    with pytest.raises(bd.Error, match="index 7 is out of range"):
        evaluate.reference(ops.Gather(), [np.zeros(3), np.array([7])])


def test_scatter_accumulates_across_chunks(monkeypatch):
    monkeypatch.setattr(indexing, "SCATTER_CHUNK_ELEMENTS", 4)
    indices = np.array([[0], [-1], [2], [0], [0]])
    (y,) = evaluate.evaluate(ops.Scatter(None, "add"), [np.zeros((3, 2)), indices, np.ones((5, 2))])
    assert y.tolist() == [[3, 3], [0, 0], [2, 2]]
