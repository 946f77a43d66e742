"""A method that takes a step in a millisecond, for tests of the runner itself."""

import torch
from mmengine.config import Config
from torch import nn

from mmconsistent.engine.interfaces import BatchSource, Evaluation, Evaluator, TaskData, TrainableModel
from mmconsistent.engine.registry import BATCHES, DATA, EVALUATORS, MODELS
from mmconsistent.engine.runner import StepRunner
from mmconsistent.engine.units import Steps


@DATA.register_module()
class ToyData(TaskData):
    classes = ("a", "hat (red)")

    def __init__(self, root="", image_size=16, classes=None):
        pass

    def split_hash(self):
        return "toy"

    def describe(self):
        return "Numbers."


@BATCHES.register_module()
class ToyBatches(BatchSource):
    global_batch = max_parts = steps_per_epoch = 4
    micro_batches = 1

    def __init__(self, data, seed, noise_steps: Steps = 0):
        pass

    def load(self, step, part, parts):
        return {"x": torch.randn(4, 3, generator=torch.Generator().manual_seed(step))}

    def describe(self):
        return "4 numbers"


class Layers(nn.Sequential):
    def layer_depths(self):
        return {name: 2 - int(name[0]) for name, _ in self.named_parameters()}


@MODELS.register_module()
class ToyModel(TrainableModel):
    task = "classification"

    def __init__(self, classes, refine_steps=3, head=None):
        super().__init__()
        self.backbone, self.head = Layers(nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 3)), nn.Linear(3, 1)
        self.scale = None

    def init_weights(self):
        pass

    def start_from(self, weights, classes):
        self.load_state_dict(weights)

    def begin_stage(self, data, resumed, scale=1.0, start_step: Steps = 0):
        self.scale = scale

    def forward(self, x):
        return self.scale * self.head(self.backbone(x))

    def accumulate_gradients(self, micro_batches, step):
        loss = (self(micro_batches[0]["x"]) - 1).square().mean()
        step.backward(loss)
        self.facts["steps"] = self.facts.get("steps", 0) + 1
        return {"loss": loss.detach(), "share/hat (red)": 0.5}


@EVALUATORS.register_module()
class ToyEvaluator(Evaluator):
    """`accuracy` follows `scores`, by step. `bias` and `scale` show which model was scored."""

    main_score = "accuracy"

    def __init__(self, data, scores=None):
        self.scores = scores

    def evaluate(self, model):
        steps = model.facts["steps"]
        accuracy = self.scores[steps - 1] if self.scores else steps / 100
        return Evaluation({"accuracy": accuracy, "bias": model.head.bias.item(), "scale": model.scale})


def toy_config(work_dir, settings=None):
    config = Config(
        {
            "work_dir": str(work_dir),
            "data": {"type": "ToyData", "image_size": 16},
            "batches": {"type": "ToyBatches"},
            "model": {"type": "ToyModel"},
            "evaluator": {"type": "ToyEvaluator"},
            "optim_wrapper": {"optimizer": {"type": "SGD", "lr": 0.05, "momentum": 0.9}},
            "train_cfg": {"max_iters": 6, "val_interval": 2, "checkpoint_interval": 1, "keep_checkpoints": 99},
            "vis_backends": [],
        }
    )
    config.merge_from_dict(settings or {})
    return config


def toy_runner(work_dir, settings=None, **hook):
    return StepRunner(toy_config(work_dir, (settings or {}) | ({"custom_hooks": [hook]} if hook else {})))


class PowerCut(Exception):
    pass


def train_until(step, runner):
    """The run dies before it takes the step after `step`."""
    try:
        take_step = runner.train_loop.train_step

        def fail_later(*arguments):
            if runner.iter == step:
                raise PowerCut
            return take_step(*arguments)

        runner.train_loop.train_step = fail_later
        runner.train()
    except PowerCut:
        return
    raise AssertionError(f"The run ended before step {step}.")


RESUME = {"resume": "latest"}
TWO_STAGES = {"stages": {"first": {"steps": 2}, "second": {"steps": 4, "model": {"scale": 2.0}}}}
