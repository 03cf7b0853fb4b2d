import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import pytest
import torch
from running import same_weights
from torch import nn

from softer_iou import UserError
from softer_iou.training.checkpoint import read_checkpoint
from softer_iou.training.loop import train
from softer_iou.training.settings import Schedule

SCHEDULE = Schedule(30, learning_rate=0.05, warmup_steps=5, clip_norm=0.5, checkpoint_period=8)


def network(dropout=0.2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 8), nn.Dropout(dropout), nn.Linear(8, 1))


def batches(start):
    return (torch.randn(16, 2, generator=torch.Generator().manual_seed(step)) for step in count(start))


def error(model, x):
    return (model(x)[:, 0] - x.sum(1)).square().mean()


def trained(model, source=batches, folder=None):
    train(model, lambda x: {"loss_sum": error(model, x), "rows": len(x)}, source, SCHEDULE, folder)
    return model.state_dict()


def test_it_equals_a_loop_written_by_hand():
    model = network(dropout=0)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    for step, x in zip(range(30), batches(0), strict=False):
        optimizer.param_groups[0]["lr"] = 0.05 * min((step + 1) / 5, 1, (30 - step) / 12)
        optimizer.zero_grad()
        error(model, x).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    torch.testing.assert_close(trained(network(dropout=0)), model.state_dict())


def test_in_float16_an_overflow_skips_its_step_and_training_goes_on():
    model = network(dropout=0)

    def losses(x):
        with torch.autocast("cpu", torch.float16):
            return {"loss_sum": 100 * error(model, x)}

    x = next(batches(99))
    before = error(model, x).item()
    train(model, losses, batches, replace(SCHEDULE, steps=1, float16=True))
    assert error(model, x).item() == before
    train(model, losses, batches, replace(SCHEDULE, steps=60, float16=True))
    assert error(model, x) < before / 10


def test_without_a_folder_it_leaves_no_trace(caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = network()
    before = torch.get_rng_state()
    with caplog.at_level(logging.INFO), torch.no_grad():
        trained(model)
    assert torch.equal(torch.get_rng_state(), before) and not model.training
    assert not caplog.records and not any(tmp_path.iterdir())


def test_a_folder_and_another_thread_change_no_weight(tmp_path):
    with ThreadPoolExecutor() as pool:
        pool.submit(trained, network(), folder=tmp_path).result()
    assert same_weights(read_checkpoint(tmp_path / "model_final.pth").model, trained(network()))
    lines = [json.loads(line) for line in (tmp_path / "metrics.json").read_text().splitlines()]
    assert [(line["iteration"], line["rows"]) for line in lines] == [(19, 16), (29, 16)]


def test_a_batch_that_fails_is_saved_before_and_resumed_from(tmp_path):
    def failing(start):
        yield from (x for _, x in zip(range(11), batches(start), strict=False))
        raise UserError("damaged")

    with pytest.raises(UserError, match="damaged"):
        trained(network(), failing, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*.pth")) == ["model_0000008.pth", "model_0000011.pth"]
    assert same_weights(trained(network(), folder=tmp_path), trained(network()))
