"""Graphs, tensors and training on a GPU: placement, transfers, options and failures."""

import copy
import itertools
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fake_cuda_libraries
import numpy as np
import pytest
from against_torch import Call, assert_close, noise
from onnx_support import load, make_model
from small_network import image, network, save_classifier

import blockdnn as bd
from blockdnn import nn, optim
from blockdnn.engine.cuda import replay, runtime
from blockdnn.engine.errors import ArgumentError, DeviceError, OutOfMemoryError
from blockdnn.nn import functional as F

pytestmark = pytest.mark.filterwarnings("error:no CUDA graph")


def algorithms(graph, shape):
    return [row.operator for row in graph.summary(shape, optimized=True)]


def algorithms_run(graph):
    return {step.algorithm for step in graph.get_times()}


@pytest.mark.parametrize(("precision", "tolerance"), [("full", 1e-4), ("tf32", 1e-2), ("half", 1e-2)])
def test_network_gives_the_cpus_answer_in_the_callers_kind_of_array(cupy, engine, precision, tolerance):
    on_cpu, graph = bd.compile(network()), bd.compile(network(), backend=engine, precision=precision)
    results = []
    for step, side in enumerate([12, 12, 12, 9, 12]):
        x = image(side, 2) + step
        results.append((graph(x), graph(cupy.asarray(x)), on_cpu(x)))
    for host, device, expected in results:  # later calls have left them alone
        assert type(host) is np.ndarray and type(device) is cupy.ndarray and device.flags.c_contiguous
        for y in (host, device.get()):
            np.testing.assert_allclose(y, expected, atol=tolerance * np.abs(expected).max())


def test_loaded_graph_moves_saves_and_pickles(cupy, tmp_path):
    save_classifier(path := tmp_path / "model.onnx")
    graph, x = bd.load(path), noise(1, 3, 64, 64)
    expected = graph(x)
    assert_close(graph(cupy.asarray(x.astype(np.float64))).get(), expected)  # it follows its input
    assert graph.to("cuda").options.device == "cuda:0" and "channel sums" in algorithms(graph, x.shape)
    assert_close(graph(cupy.asarray(x[0])).get(), expected[0])
    assert_close(graph.submit(cupy.asarray(x)).result().get(), expected)
    assert_close(pickle.loads(pickle.dumps(graph))(x), expected)
    graph.train()(x).sum().backward()
    assert {(p.device, p.grad.device) for p in graph.parameters()} == {("cuda:0", "cuda:0")}
    graph.eval().save(path)
    np.testing.assert_array_equal(bd.load(path)(x), expected)
    np.testing.assert_array_equal(graph.to("cpu")(cupy.asarray(x)).get(), expected)
    assert {p.device for p in graph.parameters()} == {"cpu"}


def test_dlpack_goes_both_ways_without_sharing_memory(cupy):
    x = cupy.asarray(noise(2, 3))
    t = bd.as_tensor(x)
    x *= 0
    exported = cupy.from_dlpack(t)
    exported *= 2
    assert t.is_cuda and t.__dlpack_device__() == (2, 0) and "cuda:0" in repr(t)
    assert_close([t, exported.get()], [noise(2, 3), noise(2, 3) * 2])

    class Foreign:
        __dlpack__, __dlpack_device__ = staticmethod(exported.__dlpack__), lambda self: (2, 0)

    assert_close(bd.compile(Call(bd.relu))(Foreign()).get(), np.maximum(noise(2, 3) * 2, 0))


def test_wrong_inputs_are_named(cupy):
    with bd.Graph(device="cuda") as graph:
        graph.output(bd.tensor(noise(4, 2)).gather(0, bd.input("rows", (None, 2), dtype=bd.int64)))
    for x, message in [([[0.5, 1]], "cannot hold"), ([[0, 1, 2]], "expected shape"), ([[0, 4]], "out of range")]:
        with pytest.raises(bd.Error, match=message):
            graph(cupy.asarray(x))
    for options in ({"prefer": "best"}, {"workspace_mb_limit": -1}, {"device": "cpu", "backend": "cupy"}):
        with pytest.raises(ArgumentError):
            bd.Graph(**options)
    with pytest.raises(DeviceError, match="there is no cuda:99"):
        graph.to("cuda:99")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("optimizer", ["SGD(p, 0.05, 0.9)", "AdamW(p, eps=1e-3)", "Adam(p, eps=1e-3, amsgrad=True)"])
def test_training_follows_the_cpu(cupy, compiled, optimizer):
    def trained(device):
        net = network().train().to(device)
        model, steps = (
            bd.compile(net) if compiled else net,
            eval(f"optim.{optimizer}", {"optim": optim, "p": net.parameters()}),
        )
        for step in range(3):
            steps.zero_grad(set_to_none=step != 1)
            F.cross_entropy(model(image(8, 2) + step).mean((2, 3)), [1, 4]).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            steps.step()
            steps.load_state_dict(copy.deepcopy(steps.state_dict()))
        assert {x.device for x in (*net.state_dict().values(), *(p.grad for p in net.parameters()))} == {device}
        return [*net.state_dict().values(), bd.compile(net).eval()(image(8))]

    assert_close(trained("cuda:0"), trained("cpu"))


def test_gradients_return_to_each_tensors_device(cupy):
    x, w = bd.tensor([1.0, 2.0], requires_grad=True), bd.tensor([3.0, 4.0], device="cuda", requires_grad=True)
    y = (x * 2).cuda() * w + x
    y.backward(np.array([1, 10]))
    assert (y.device, x.grad.device, w.grad.device) == ("cuda:0", "cpu", "cuda:0")
    assert (x.grad.tolist(), w.grad.tolist()) == ([7, 90], [2, 40])
    with bd.no_grad():
        w[0] = 5
        x += w
    assert (x.device, w.device, x.tolist()) == ("cpu", "cuda:0", [6, 6])


def test_scope_places_new_tensors_and_layers(cupy):
    with bd.device("cuda", engine="cupy"):
        made = [bd.zeros(2), bd.arange(3), bd.randperm(3), bd.randn(2), *nn.BatchNorm2d(2).state_dict().values()]
        assert bd.Graph().options.backend == "cupy" and bd.zeros(2, device="cpu").device == "cpu"
        with bd.device("cpu"):
            assert bd.Graph().options.backend == "native" and not bd.ones(1).is_cuda
    made += [bd.zeros_like(made[0]), *nn.BatchNorm1d(2, device="cuda").buffers(), nn.Linear(1, 1).cuda().weight]
    assert {x.device for x in made} == {"cuda:0"}
    assert "cuda:0" in bd.info()["devices"]


def test_random_numbers_follow_the_seed_and_their_distribution(cupy):
    def drawn(seed, dropout):
        with bd.device("cuda", seed=seed):
            return [x.numpy() for x in (bd.rand(20000), bd.randn(20000), dropout(bd.ones(20000)))]

    uniform, normal, mask = first = drawn(1, nn.Dropout(0.25))
    np.testing.assert_array_equal(drawn(1, bd.compile(nn.Dropout(0.25))), first)
    assert not np.array_equal(drawn(2, nn.Dropout(0.25))[0], uniform) and 0 <= uniform.min() <= uniform.max() < 1
    moments = [uniform.mean(), uniform.var(), normal.mean(), normal.var(), (mask == 0).mean(), mask.mean()]
    np.testing.assert_allclose(moments, [0.5, 1 / 12, 0, 1, 0.25, 1], atol=0.03)


def test_mixed_graph_runs_and_trains_each_node_on_its_device(cupy):
    first, second, x = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1), image(8)
    expected = second(F.max_pool2d(first(x), 2)) + 1
    gradient = bd.autograd.grad(expected.sum(), first.weight)
    with bd.Graph() as graph:
        y = first(bd.input("x", x.shape))
        with bd.device("cuda", engine="cupy"):
            y = F.max_pool2d(y, 2)
        graph.output(second(y) + 1)
    graph.reset_times()
    assert_close(graph(x), expected.numpy())
    graph.train()(x).sum().backward()
    assert_close(first.weight.grad, gradient[0].numpy())
    assert [step.algorithm for step in graph.get_times()].count("window") == 4  # two forward, two for the gradient
    assert not any(name.startswith(("cudnn", "cublas")) for name in algorithms_run(graph))
    assert_close(graph.eval().to("cpu")(x), expected.numpy())
    assert "window" not in algorithms_run(graph) and {str(node.device) for node in graph.nodes} == {"cpu"}


def test_quantised_model_runs_as_it_does_on_the_cpu(cupy):
    model, _ = make_model(
        "codes = QuantizeLinear(x, scale) rounded = DequantizeLinear(codes, scale) "
        "w = DequantizeLinear(weight, scale) y = Conv(rounded, w)",
        x=(x := np.abs(noise(1, 4, 6, 6))),
        scale=np.array(0.125, np.float32),
        weight=(noise(4, 4, 3, 3) * 9).astype(np.int8),
    )
    assert_close(load(model, device="cuda")(x), load(model, backend="reference")(x))


def test_variables_are_updated_on_the_gpu(cupy):
    with bd.device("cuda"):
        total = bd.Variable(np.zeros(2, np.float32))
        with bd.Graph():
            x = bd.input("x", (2,))
            step = bd.function([x], total * 2, updates=[(total, total + x)])
    assert [step([1, 2]).tolist() for _ in range(3)] == [[0, 0], [2, 4], [4, 8]] and total.is_cuda
    bd.feed(total, [5, 6], force_cpu=True)
    assert step([1, 2]).tolist() == [10, 12] and not total.is_cuda


def test_threads_on_their_own_streams_share_a_graph(cupy):
    graph, expected = bd.compile(network(), device="cuda"), bd.compile(network())

    def call(step):
        with cupy.cuda.Stream(non_blocking=True):
            return graph(cupy.asarray(image(8) + step)).get()

    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(call, range(9))), [expected(image(8) + step) for step in range(9)])


def test_epilogue_is_one_kernel(cupy):
    conv, norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4).eval()
    block = Call(lambda x: F.silu(norm(conv(x)) + x))
    assert algorithms(bd.compile(block, backend="cupy"), (1, 4, 5, 5))[-2:] == ["cublas 1x1", "elementwise"]
    assert algorithms(bd.compile(block, backend="cupy", fuse=False), (1, 4, 5, 5)).count("elementwise") >= 4


@pytest.mark.parametrize("prefer", ["fastest", "limited_workspace", "no_workspace", "autotune"])
def test_every_preference_gives_the_same_answer(engine, prefer):
    assert_close(bd.compile(network(), backend=engine, prefer=prefer)(image(8)), bd.compile(network())(image(8)))


def test_autotuning_times_cublas_however_many_plans_cudnn_has(stand_in, monkeypatch):
    monkeypatch.setattr("blockdnn.engine.cuda.algorithms.MOST_TIMED", 1)
    seconds = itertools.count(0, -1)  # whatever is timed last wins
    monkeypatch.setattr("blockdnn.engine.cuda.runtime.Gpu.timed", lambda _, work: (work(), next(seconds)))
    graph = bd.compile(nn.Conv2d(3, 4, 1, bias=False).eval(), device="cuda", prefer="autotune")
    assert algorithms(graph, (1, 3, 5, 5)) == ["cublas 1x1"]


@pytest.mark.parametrize(
    ("options", "plan"),
    [
        ({}, ("WINOGRAD", 64 << 20)),
        ({"algorithm": "direct"}, ("", 4 << 20)),
        ({"prefer": "limited_workspace"}, ("", 4 << 20)),
        ({"workspace_mb_limit": 1}, ("", 1 << 10)),
        ({"precision": "tf32"}, ("TENSOR_CORE", 0)),
        ({"precision": "half"}, ("DOWN_CONVERT_INPUTS", 0)),
        ({"prefer": "no_workspace"}, None),
    ],
)
def test_options_choose_among_cudnns_plans(stand_in, options, plan):
    fake_cuda_libraries.executed.clear()
    bd.compile(nn.Conv2d(3, 4, 3).eval(), device="cuda", **options)(image(8))
    assert fake_cuda_libraries.executed == ([plan] if plan else [])


@pytest.mark.parametrize(("precision", "compute_type"), [("full", 68), ("tf32", 77), ("half", 74)])
def test_precision_reaches_cublas(stand_in, precision, compute_type):
    fake_cuda_libraries.products.clear()
    bd.compile(nn.Linear(3, 4).eval(), device="cuda", precision=precision)(noise(2, 3))
    assert fake_cuda_libraries.products == [compute_type]


def test_workspace_limit_is_obeyed(stand_in, monkeypatch):
    layer, x = nn.Conv2d(3, 2, 7, padding=3).eval(), image(60)
    monkeypatch.setattr(stand_in, "largest_allocation", 1 << 17)
    assert_close(bd.compile(layer, backend="cupy", workspace_mb_limit=1 / 8)(x), layer(x).numpy())
    with pytest.raises(OutOfMemoryError, match="workspace_mb_limit"):
        bd.compile(layer, backend="cupy")(x)


def test_graph_survives_running_out_of_memory(stand_in, monkeypatch):
    graph, expected = bd.compile(network(), backend="cupy"), bd.compile(network())(image(8))
    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError):
        patch.setattr(stand_in, "largest_allocation", 40000)
        graph(image(8))
    assert_close(graph(image(8)), expected)


def test_replay_is_one_launch_that_follows_the_weights(stand_in):
    graph = bd.compile(net := network().cuda())
    x, before = sys.modules["cupy"].asarray(image(8)), stand_in.replays
    graph(x)
    downloads = stand_in.downloads
    graph(x), graph(x)
    assert (stand_in.replays - before, stand_in.downloads) == (2, downloads)
    net.load_state_dict(network(1).state_dict())
    assert_close(graph(x).get(), bd.compile(network(1))(image(8)))


def trained(device, step, steps=6):
    """The losses and the final state, with `step(model, images)` making each step's gradients."""
    net = network().train().to(device)
    model, optimizer, losses = bd.compile(net), optim.SGD(net.parameters(), 0.01, 0.9), []
    for number in range(steps):
        optimizer.zero_grad()
        losses.append(step(model, bd.tensor(image(8) + number / 4, device=device)))
        optimizer.step()
    return [x.cpu().detach() for x in (*losses, *net.state_dict().values())]


def one_pass(model, x):
    (y := model(x)).square().mean().backward()
    return y


def two_passes_at_once(model, x):
    (y := model(x) * model(x * 2)).mean().backward()
    return y


def backward_twice_around_a_forward(model, x):
    (loss := model(x).square().mean()).backward(retain_graph=True)
    model(x * 3)
    loss.backward()
    return loss


def strided_input(model, x):
    return one_pass(model, bd.cat([x, x], 3)[..., ::2])


@pytest.mark.parametrize("step", [one_pass, two_passes_at_once, backward_twice_around_a_forward, strided_input])
def test_replayed_training_overwrites_nothing_that_is_kept(cupy, step):
    assert_close(trained("cuda", step), trained("cpu", step))


def test_training_step_becomes_three_replays(stand_in):
    counts = []

    def step(model, x):
        counts.append(stand_in.replays)
        return one_pass(model, x)

    trained("cuda", step)
    assert counts[-1] - counts[-2] == 3


def test_recordings_keep_to_their_share_of_memory(stand_in, monkeypatch):
    monkeypatch.setattr(stand_in, "pool_bytes", sys.modules["cupy"].MEMORY // 5)
    first, second = (bd.compile(network(), device="cuda") for _ in range(2))
    before = stand_in.replays
    for graph in [first] * 3 + [second] * 3:
        assert_close(graph(image(8)), bd.compile(network())(image(8)))
    assert stand_in.replays - before == 2


def test_recordings_give_way_when_memory_runs_out(stand_in, monkeypatch):
    first, second = (bd.compile(network(), device="cuda") for _ in range(2))
    expected, cupy = [first(image(8)) for _ in range(2)][-1], sys.modules["cupy"]
    allocate = cupy.empty

    def scarce(*arguments):
        if any(recording.gpu is gpu for recording in replay._recordings):
            raise cupy.OutOfMemoryError
        return allocate(*arguments)

    monkeypatch.setattr((gpu := runtime.gpu_named("cuda:0")).xp, "empty", scarce)
    assert_close([second(image(8)), first(image(8))], [expected] * 2)


def test_training_step_stays_on_the_device_and_on_the_callers_stream(stand_in):
    net, cupy = network().train().cuda(), sys.modules["cupy"]
    optimizer, downloads = optim.SGD(net.parameters(), 0.1, 0.9), stand_in.downloads
    stand_in.streams.clear()
    with cupy.cuda.Stream() as stream:
        for model in (net, bd.compile(net)):
            model(cupy.asarray(image(8))).square().mean().backward()
            optimizer.step()
    assert (stand_in.downloads, stand_in.streams) == (downloads, {stream.ptr})


def test_two_gpus_meet_only_through_to(stand_in):
    a, b = bd.ones(2, device="cuda:0"), bd.ones(2, device="cuda:1", requires_grad=True)
    with pytest.raises(DeviceError, match="cuda:0 and cuda:1"):
        a + b
    (a * b.to(a)).sum().backward()
    assert (b.grad.device, b.grad.tolist()) == ("cuda:1", [1, 1])


USES = [
    'bd.device("cuda:0").__enter__()',
    'bd.set_default_device("cuda")',
    'bd.Graph().to("cuda")',
    'bd.Graph(backend="cupy")',
    'nn.ReLU().to("cuda")',
    'bd.zeros(1, device="cuda")',
]


@pytest.mark.parametrize("use", USES)
def test_what_is_missing_is_named(stand_in, monkeypatch, use):
    monkeypatch.setattr(stand_in, "gpus", 0)
    with pytest.raises(DeviceError, match="nvidia-smi"):
        eval(use)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=r"blockdnn\[cuda12\]"):
        eval(use)
    assert not bd.cuda.is_available() and bd.current_device().kind == "cpu"


def test_cudnn_is_the_default_only_where_it_is_installed(stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "cudnn", None)
    assert algorithms(bd.compile(nn.Conv2d(3, 4, 1, bias=False).eval(), device="cuda"), (1, 3, 4, 4)) == ["cublas 1x1"]
    with pytest.raises(DeviceError, match="nvidia-cudnn-frontend"):
        bd.Graph(backend="cudnn")


def test_cudnn_that_fails_to_start_is_named(stand_in, monkeypatch):
    def create_handle():
        raise RuntimeError("Multiple libcudart libraries found")

    monkeypatch.setattr(fake_cuda_libraries.cudnn, "create_handle", create_handle)
    with pytest.raises(DeviceError, match=r'libcudart.*"cupy"'):
        bd.compile(nn.Conv2d(3, 4, 1).eval(), device="cuda")(image(4))


def test_handles_outlive_their_threads(cupy):
    pool, gpu, handles = runtime.HandlePool(object), runtime.gpu_named("cuda:0"), []
    for _ in range(2):
        with ThreadPoolExecutor(1) as executor:
            handles.append(executor.submit(pool.get_handle, gpu).result())
    assert handles[0] is handles[1] is pool.get_handle(gpu)


def test_the_cpu_path_loads_nothing_for_gpus():
    program = (
        "import sys, blockdnn as bd; bd.compile(bd.nn.ReLU().eval())(bd.ones(2).to('cpu'));"
        "assert not [name for name in sys.modules if name.startswith(('cupy', 'cudnn', 'blockdnn.engine.cuda'))]"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_docs_examples_run(cupy):
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/gpu.md").read_text(), re.DOTALL)
    exec("".join(blocks), names := {})
    assert names["net"][0].weight.is_cuda
