"""Each query's statistics by their definitions, from the whole float64 matrix."""

import math

import torch
import torch.nn.functional as F


def by_definition(call, rows):
    """Entropy, max logit and visible keys [B, H, t] of a call with q and k. Padding sees -1 keys."""
    q, k = call.query.cpu().double(), call.key.cpu().double()
    logits = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * call.scale
    queries, keys = (torch.as_tensor(n).cpu().view(-1, 1, 1, 1) for n in call.lengths or call.shape[2:])
    i, j = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    ahead = j - i - (keys - queries) * call.from_end
    if call.cap is not None:
        logits = call.cap * (logits / call.cap).tanh()
    if call.slopes is not None:
        logits = logits - call.slopes.cpu()[..., None, None] * ahead.abs()
    before, after = (math.inf if side is None else side for side in call.window)
    seen = (
        ((j < keys) & (ahead >= -before) & (ahead <= (0 if call.causal else after))).expand_as(logits).clone()
    )
    if call.mask is not None and call.mask.dtype == torch.bool:
        seen &= call.mask.cpu()
    elif call.mask is not None:
        logits = logits + call.mask.cpu()
        seen &= ~(call.mask.cpu() < -9000)
    logits = logits.masked_fill(~seen, -math.inf)
    if call.sinks is not None:
        logits = torch.cat([logits, call.sinks.cpu().view(-1, 1, 1).expand(*logits.shape[:3], 1)], -1)
    count = (seen.sum(-1) + (call.sinks is not None)).where((i < queries)[..., 0], -1)
    whole = torch.special.entr(logits.softmax(-1)).sum(-1), logits.amax(-1), count.double()
    rows = torch.tensor([list(rows)]) if isinstance(rows, range) else rows.cpu()
    return [values.gather(2, rows[:, None].expand(*values.shape[:2], -1)) for values in whole]


def assert_rows_match(measured, call, rows):
    entropy, peak, keys = (values.cpu().double() for values in measured)
    expected_entropy, expected_peak, expected_keys = by_definition(call, rows)
    assert torch.equal(keys.where(expected_keys >= 0, -1), expected_keys)
    some = expected_keys > 0
    torch.testing.assert_close(peak[some], expected_peak[some], atol=1e-4, rtol=1e-5, equal_nan=True)
    # fp32 logits of 10,000 round by 0.001 at each addition: it shows in a row, not in a mean.
    atol = 1e-4 + 1e-6 * expected_peak[some].nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(entropy[some], expected_entropy[some], atol=atol, rtol=0, equal_nan=True)
    errors = (entropy - expected_entropy).where(some, math.nan).nanmean((0, 2))
    assert errors.nan_to_num().abs().max() < 1e-4


def assert_totals_match(totals, call):
    """Exact totals [6, heads], as means over the queries that see a key. All of those must be real."""
    entropy, peak, keys = by_definition(call, range(call.shape[2]))
    real, totals = keys > (call.sinks is not None), totals.cpu().double()
    count, units = real.sum((0, 2)).double(), F.normalize(call.query.cpu().double(), dim=-1)
    pairs = real[..., None] & real[..., None, :] & ~torch.eye(call.shape[2], dtype=torch.bool)
    cosines = (units @ units.mT).where(pairs, 0).sum((2, 3)) / pairs.sum((2, 3)).clamp(min=1)
    means = [values.where(real, 0).sum((0, 2)) / count for values in (entropy, keys.log())]
    expected = [
        *means,
        count,
        cosines.sum(0),
        pairs.any(3).any(2).sum(0),
        peak.where(real, -math.inf).amax((0, 2)),
    ]
    found = torch.cat([totals[:2] / count, totals[2:]])
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=1e-5, equal_nan=True)
