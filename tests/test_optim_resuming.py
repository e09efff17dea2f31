"""Optimisers and schedulers resume from our state and from PyTorch's, as PyTorch's do."""

import pytest
import torch
from against_torch import assert_close, evaluate

import blockdnn as bd

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")

SCHEDULES = [
    "StepLR(o, 2, 0.5, **resume)",
    "MultiStepLR(o, [2, 5, 5], 0.5, **resume)",
    "ExponentialLR(o, 0.5, **resume)",
    "LambdaLR(o, lambda epoch: 1 / (1 + epoch), **resume)",
    "LambdaLR(o, Halving(), **resume)",
    "CosineAnnealingLR(o, 4, 0.1, **resume)",
]


class Halving:
    factor = 1.0

    def __call__(self, epoch):
        self.factor /= 2
        return self.factor


def make_optimizer(library, source="SGD(p, 1.0)"):
    return evaluate(f"lib.optim.{source}", library, p=[library.ones(2, requires_grad=True)])


def make_schedule(library, source, optimizer, **resume):
    return evaluate(f"lib.optim.lr_scheduler.{source}", library, o=optimizer, resume=resume, Halving=Halving)


def list_rates(schedule, count, *metric):
    rates = []
    for _ in range(count):
        rates.append(schedule.optimizer.param_groups[-1]["lr"])
        schedule.step(*metric)
    return rates


@pytest.mark.parametrize("source", SCHEDULES)
@pytest.mark.parametrize("last_epoch", [0, 2, 3])
def test_schedule_resumes_at_last_epoch(source, last_epoch):
    def resume(library):
        list_rates(make_schedule(library, source, optimizer := make_optimizer(library)), 3)
        return list_rates(make_schedule(library, source, optimizer, last_epoch=last_epoch), 8)

    assert resume(bd) == pytest.approx(resume(torch))


@pytest.mark.parametrize("source", SCHEDULES)
@pytest.mark.parametrize(("saver", "loader"), [(torch, bd), (bd, torch), (bd, bd)])
def test_schedule_resumes_from_state(source, saver, loader, tmp_path):
    saved, loaded = (make_schedule(library, source, make_optimizer(library)) for library in (saver, loader))
    list_rates(saved, 3)
    loaded.optimizer.load_state_dict(saved.optimizer.state_dict())
    bd.save(saved.state_dict(), tmp_path / "state")
    loaded.load_state_dict(bd.load_checkpoint(tmp_path / "state"))
    assert list_rates(loaded, 6) == pytest.approx(list_rates(saved, 6))


def test_added_group_is_scheduled_or_refused():
    plateau = bd.optim.lr_scheduler.ReduceLROnPlateau(optimizer := make_optimizer(bd), patience=0)
    by_lambda = bd.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1)
    optimizer.add_param_group({"params": [bd.ones(1)]})
    assert list_rates(plateau, 3, 1.0) == pytest.approx([1, 1, 0.1])
    with pytest.raises(bd.Error, match="each of 2 groups"):
        by_lambda.step()


@pytest.mark.parametrize("source", ["AdamW(p, 0.1)", "Adam(p, 0.1)"])
@pytest.mark.parametrize("omitted", [(), ("decoupled_weight_decay", "maximize", "amsgrad")])
def test_adam_state_loads_as_in_pytorch(source, omitted):
    def resume(library):
        state, optimizer = (
            make_optimizer(torch, "Adam(p, 0.1, weight_decay=0.5)").state_dict(),
            make_optimizer(library, source),
        )
        state["param_groups"] = [{k: v for k, v in state["param_groups"][0].items() if k not in omitted}]
        optimizer.load_state_dict(state)
        (parameter,) = optimizer.param_groups[0]["params"]
        parameter.sum().backward()
        optimizer.step()
        return parameter

    assert_close(resume(bd), resume(torch))
