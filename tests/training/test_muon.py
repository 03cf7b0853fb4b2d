import copy

import torch
from torch import nn

from softer_iou.training.muon import Muon, hidden_matrices, orthogonalize


def test_orthogonalizing_keeps_the_singular_vectors_and_evens_out_their_values():
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(48, 32), full_matrices=False)
    core = u.T @ orthogonalize(u @ torch.logspace(-1.5, 0, 32).diag() @ v) @ v.T
    assert core.diag().min() > 0.65 and core.diag().max() < 1.25
    torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)


def test_only_hidden_matrices_leave_adamw_and_they_move_down_the_orthogonal_gradient():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Embedding(40, 32), nn.Linear(32, 64), nn.Linear(64, 2))
    plain, start = copy.deepcopy(ours), ours[1].weight.detach().clone()
    settings = {"lr": 0.01, "weight_decay": 0.5}
    muon = Muon([{"params": ours.parameters(), **settings}], hidden_matrices(ours))
    for a, b in zip(ours.parameters(), plain.parameters(), strict=True):
        a.grad = torch.randn_like(a)
        b.grad = a.grad.clone()
    muon.step()
    torch.optim.AdamW(plain.parameters(), **settings).step()
    expected = plain.state_dict() | {"1.weight": 0.995 * start - 0.016 * orthogonalize(plain[1].weight.grad)}
    torch.testing.assert_close(ours.state_dict(), expected, atol=5e-4, rtol=0)
