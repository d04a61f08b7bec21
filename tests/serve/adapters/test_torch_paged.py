"""The CUDA path on a CPU. Only the capture itself and the FlashAttention kernel are stand-ins."""

import pytest

from launcher.serve.step import Layout, Row
from tests.support.models import pipeline, tiny_model, torch_logits, worst_error
from tests.support.needs import need_module

need_module("transformers")

import torch  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from launcher.serve.adapters import torch_attention, torch_graphs  # noqa: E402
from launcher.serve.adapters.torch_pool import Pool  # noqa: E402


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it replays the operators on the tensors that they had, with no Python in between."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in ("item", "_local_scalar_dense", "is_nonzero", "nonzero")
        self.calls.append((operator, args, kwargs or {}, operator(*args, **kwargs or {})))
        return self.calls[-1][-1]

    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            result = operator(*args, **kwargs)
            for old, new in zip(*map(torch.utils._pytree.tree_leaves, (recorded, result)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def capture(work):
    with Recording() as recording:
        output = work()
    return recording.replay, output


@torch.library.custom_op("tests::paged_attention", mutates_args=())
def paged_attention(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    bounds: torch.Tensor,
    ends: torch.Tensor,
    tables: torch.Tensor,
    scale: float,
    left: int,
) -> torch.Tensor:
    outputs = []
    for own, end, table in zip(query.split(bounds.diff().tolist()), ends.tolist(), tables, strict=True):
        distance = torch.arange(end - len(own), end)[:, None] - torch.arange(end)
        mask = (distance >= 0) & (distance <= (left if left >= 0 else end))
        tensors = (
            one.transpose(0, 1) for one in (own, keys[table].flatten(0, 1)[:end], values[table].flatten(0, 1)[:end])
        )
        output = torch.nn.functional.scaled_dot_product_attention(*tensors, mask, scale=scale, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def varlen_attn(
    query, keys, values, bounds, key_bounds, max_q, max_k, *, scale, window_size, seqused_k, block_table, **_
):
    """Does what torch documents for `varlen_attn` with a block table."""
    assert {bounds.dtype, key_bounds.dtype, seqused_k.dtype, block_table.dtype} == {torch.int32}
    return paged_attention(query, keys, values, bounds, seqused_k, block_table, scale, window_size[0])


@pytest.fixture(autouse=True)
def few_graphs(monkeypatch):
    monkeypatch.setattr(torch_graphs, "_SIZES", (1, 4, 12))


def accelerated(folder, capture, *, flash):
    stages = pipeline(folder, ("torch", 2), ("torch", 3))
    with torch.inference_mode():
        for stage in stages:
            stage._runner.accelerate(capture, flash=flash)
    return stages


@pytest.mark.parametrize(("architecture", "flash"), [("llama", True), ("gemma3_text", True), ("gemma2", False)])
def test_replayed_graphs_give_the_whole_models_logits(architecture, flash, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch_attention, "varlen_attn", varlen_attn)
    expected = torch_logits(tiny_model(architecture, tmp_path))
    stages = accelerated(tmp_path, capture, flash=flash)
    assert all(stage._runner.graphs and stage._runner.flash == flash for stage in stages), caplog.text
    assert worst_error(stages, expected) < 3e-4


def test_torchs_own_flash_attention_accepts_the_arguments():
    pool, rows = Pool(Layout(4, 256, 1024, 2)), [Row(0, 300, [1], 1, [2, 0]), Row(1, 0, [1, 2], 1, [1])]
    pool.hold(4)
    batch = torch_attention.batch_of_rows(rows, pool, "meta", flash=True)
    queries, keys = (torch.empty(3, heads, 64, dtype=torch.bfloat16, device="meta") for heads in (8, 2))
    assert torch_attention.attend_tokens("layer", queries, keys, keys, batch, {}).shape == queries.shape


def test_a_graph_that_differs_and_a_kernel_that_fails_are_dropped_with_a_warning(tmp_path, caplog):
    expected = torch_logits(tiny_model("llama", tmp_path))
    stages = accelerated(tmp_path, lambda work: (lambda: None, work()), flash=True)  # a CPU has no FlashAttention
    assert "without FlashAttention" in caplog.text
    assert "without CUDA graphs: the result differs" in caplog.text
    assert worst_error(stages, expected) < 3e-4
