import pytest
import torch

from softer_iou.training import hardware


@pytest.mark.parametrize(
    ("name", "has_bfloat16", "has_amx", "expected"),
    [
        ("znver3", False, False, torch.float32),
        ("znver5", True, False, torch.bfloat16),
        ("sapphirerapids", True, False, torch.float32),
        ("sapphirerapids", True, True, torch.bfloat16),
    ],
)
def test_auto_takes_bfloat16_only_where_it_is_faster(name, has_bfloat16, has_amx, expected, monkeypatch):
    monkeypatch.setattr(hardware, "get_host_cpu_name", lambda: name)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    assert hardware.choose_dtype("auto", torch.device("cpu")) == expected


def test_amp_on_a_gpu_without_bfloat16_takes_float16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: False)
    assert hardware.choose_dtype("auto", torch.device("cuda")) == torch.float32
    assert hardware.choose_dtype("float32", torch.device("cuda"), amp=True) == torch.float16
