"""Each query's statistics by their definitions, from the whole float64 matrix."""

import math

import torch


def by_definition(call, rows):
    """Entropy, max logit and visible keys [B, H, t] of a call with q, k and a plain mask."""
    q, k = call.query.cpu().double(), call.key.cpu().double()
    logits = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * call.scale
    seen = torch.ones_like(logits, dtype=torch.bool)
    if call.mask is not None and call.mask.dtype == torch.bool:
        seen &= call.mask.cpu()
    elif call.mask is not None:
        logits = logits + call.mask.cpu()
        seen &= ~(call.mask.cpu() < -9000)
    seen = seen.tril() if call.causal else seen
    logits = logits.masked_fill(~seen, -math.inf)
    whole = torch.special.entr(logits.softmax(-1)).sum(-1), logits.amax(-1), seen.sum(-1).double()
    rows = torch.tensor([list(rows)]) if isinstance(rows, range) else rows.cpu()
    return [values.gather(2, rows[:, None].expand(*values.shape[:2], -1)) for values in whole]


def assert_rows_match(measured, call, rows):
    entropy, peak, keys = (values.cpu().double() for values in measured)
    expected_entropy, expected_peak, expected_keys = by_definition(call, rows)
    assert torch.equal(keys, expected_keys)
    some = keys > 0
    torch.testing.assert_close(peak[some], expected_peak[some], atol=1e-4, rtol=1e-5, equal_nan=True)
    # fp32 logits of 10,000 round by 0.001 at each addition: it shows in a row, not in a mean.
    atol = 1e-4 + 1e-6 * expected_peak[some].nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(entropy[some], expected_entropy[some], atol=atol, rtol=0, equal_nan=True)
    errors = (entropy - expected_entropy).where(some, math.nan).nanmean((0, 2))
    assert errors.nan_to_num().abs().max() < 1e-4
