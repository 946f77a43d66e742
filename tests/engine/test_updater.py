import pytest
import torch
from mmengine.optim import build_optim_wrapper
from torch import nn

from mmconsistent.engine.registry import call_with_settings
from mmconsistent.engine.updater import Updater
from mmconsistent.errors import UserError
from tests.engine.toy import ToyModel

SGD = {"type": "SGD", "lr": 0.1, "weight_decay": 0.5}


def toy():
    torch.manual_seed(0)
    model = ToyModel(())
    model.backbone[0].bias.requires_grad_(False)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
    return model


def updater(model, **settings):
    return call_with_settings(Updater, {"optimizer": SGD, **settings}, "optim_wrapper", model=model)


def step(updater, lr):
    updater.update(lr, updater.exchange_gradients().item())


def moves(**settings):
    """How far a unit gradient moves each parameter, at rate 1."""
    model, before = toy(), toy().state_dict()
    step(updater(model, optimizer={"type": "SGD"}, **settings), 1.0)
    return {name: round((before[name] - value).mean().item(), 5) for name, value in model.state_dict().items()}


def test_paramwise_cfg_takes_mmengines_step_in_few_groups():
    paramwise = {
        "custom_keys": {"backbone.2": {"lr_mult": 0.1, "decay_mult": 2.0}},
        "norm_decay_mult": 0.0,
        "bias_lr_mult": 2.0,
        "bypass_duplicate": True,
    }
    ours, stock = toy(), toy()
    own = updater(ours, paramwise_cfg=paramwise)
    step(own, 0.1)
    build_optim_wrapper(stock, {"optimizer": SGD, "paramwise_cfg": paramwise}).step()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert len(own.optimizer.param_groups) == 4


def test_layer_decay_and_the_other_factors_multiply():
    found = moves(
        layer_decay=0.5, lr_factors={"backbone": 0.4}, paramwise_cfg={"custom_keys": {"2.bias": {"lr_mult": 3}}}
    )
    assert [found[f"backbone.{layer}.weight"] for layer in range(3)] == [0.1, 0.2, 0.4]
    assert (found["backbone.2.bias"], found["head.weight"]) == (1.2, 1)


def test_clip_grad_is_max_grad_norm():
    assert moves(clip_grad={"max_norm": 1.0, "norm_type": 2}) == moves(max_grad_norm=1.0) != moves()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"paramwise_cfg": {"norm_decay_mul": 0}}, "Did you mean 'norm_decay_mult'"),
        ({"paramwise_cfg": {"custom_keys": {"neck": {"lr_mult": 0.1}}}}, "'neck', which is in no parameter"),
        ({"paramwise_cfg": {"custom_keys": {"head": {"lr_mul": 0.1}}}}, "Did you mean 'lr_mult'"),
        ({"paramwise_cfg": {"custom_keys": {"head": 0.1}}}, "is like"),
        ({"layer_decay": 1.5}, "up to 1"),
        ({"clip_grad": {"max_norm": 1}, "max_grad_norm": 2}, "max_grad_norm=None"),
        ({"max_grad_norm": 0}, "above 0"),
        ({"loss_scale": "dynamc", "type": "AmpOptimWrapper"}, "'dynamic' or a number"),
        ({"lr_factors": {"backbone": {"0": 0.5}}}, "name with dots"),  # as the command line splits "backbone.0"
    ],
)
def test_a_setting_that_cannot_work_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        updater(toy(), **settings)


def test_layer_decay_needs_layers():
    with pytest.raises(UserError, match="known depth"):
        updater(nn.Linear(1, 1), layer_decay=0.8)


def test_a_fused_optimiser_resumes_alike_in_another_memory_layout():
    def after_two_steps(second_layout):
        torch.manual_seed(0)
        model, state = nn.Conv2d(3, 4, 3), None
        for layout in (torch.contiguous_format, second_layout):
            own = updater(model.to(memory_format=layout), optimizer={"type": "AdamW", "fused": True})
            if state:
                own.load_state_dict(state)
            model(torch.randn(1, 3, 4, 4)).sum().backward()
            step(own, 0.01)
            state = own.state_dict()
        return model.weight

    torch.testing.assert_close(after_two_steps(torch.channels_last), after_two_steps(torch.contiguous_format))
