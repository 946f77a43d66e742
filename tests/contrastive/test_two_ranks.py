import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.contrastive.two_ranks import results


def test_two_ranks_give_the_gradients_state_and_scores_of_one_process(leaves, tmp_path):
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *loopback]
    subprocess.run(
        [*launch, "-m", "tests.contrastive.two_ranks", leaves, tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ
        | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        check=True,
        timeout=600,
    )
    alone = results(leaves)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), alone, rtol=1e-3, atol=1e-4)
