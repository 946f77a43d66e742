import copy

import torch
from torch import nn

from mmconsistent.contrastive import supcon_loss
from mmconsistent.contrastive.gradient_cache import backward_in_chunks
from mmconsistent.engine.interfaces import Step

LABELS = torch.arange(24) % 3


def loss_of(rows):
    return supcon_loss(rows, LABELS), {}


def test_chunks_give_the_gradient_of_one_graph_with_dropout_batch_norm_and_a_loss_scale():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 4)).double()
    reference, chunks = copy.deepcopy(network), torch.randn(24, 5).double().split([10, 8, 6])
    torch.manual_seed(1)
    backward_in_chunks(chunks, network, loss_of, network, Step(0, 1, backward=lambda loss: (8 * loss).backward()))

    torch.manual_seed(1)
    rows = []
    for seed, chunk in zip(torch.randint(2**62, (3,)).tolist(), chunks, strict=True):
        torch.manual_seed(seed)
        rows.append(reference(chunk).float())
    (8 * loss_of(torch.cat(rows))[0]).backward()
    torch.testing.assert_close([p.grad for p in network.parameters()], [p.grad for p in reference.parameters()])
    assert network[1].num_batches_tracked == 3


def test_only_one_chunks_graph_is_held_at_a_time():
    held = [0]

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            held.append(held[-1] + tensor.numel())

        def __del__(self):
            held.append(held[-1] - self.tensor.numel())

    def peak(chunk_count):
        network = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        start = len(held)
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            backward_in_chunks(torch.ones(24, 1, 64, 64).chunk(chunk_count), network, loss_of, network, Step(0, 1))
        return max(held[start:])

    assert peak(8) < peak(1) / 7
