"""Decides whether the latent op that `from_config` builds caches and turns what the model's own code was seen to."""

import torch

import rope_kernels as rk
from rope_kernels.configs import latent_options
from tests.configs.defaults import levels
from tests.configs.judge import ROWS, Verdict, assert_close, build, sightings_of
from tests.configs.probe import ProbeError, norm_weight


def judge_latent(config, *, prepare=lambda row, weight: (row, weight), **overrides):
    """`prepare` does to the projected row and the norm's weight what a message leaves to the caller."""
    overrides = {"dtype": torch.float32, "max_positions": ROWS} | overrides
    try:
        sightings = sightings_of(config)
    except ProbeError as error:
        return Verdict("not judged", str(error))
    for sighting in sightings:
        built = build(config, rk.LatentRoPEForward, latent_options, sighting.layer_type, overrides)
        if isinstance(built, Verdict):
            return built
        try:
            _assert_same(*built[:2], sighting, prepare)
        except AssertionError as error:
            return Verdict("wrong", f"{levels(config)[-1].model_type}, layer_type {sighting.layer_type}: {error}")
    return Verdict("right")


def _assert_same_latent(op, row, latent):
    """For a model whose row has no `k_pe`."""
    cache, weight = torch.zeros(1, *row.shape), norm_weight(row.shape[1:])
    op.prepare("cpu").execute(None, row, None, q_out=None, weight=weight, cache=cache, slots=torch.arange(len(row)))
    assert_close("the latent", cache[0], latent)


def _assert_same(op, options, sighting, prepare):
    widths = latent_dim, rotary_dim = options["latent_dim"], options["rotary_dim"]
    positions, (q, k, _) = sighting.positions, sighting.qkv
    latent = k[:, 0, :latent_dim] if sighting.latent is None else sighting.latent  # DeepSeek V4's K is the row.
    if not rotary_dim:
        return _assert_same_latent(op, sighting.row, latent)
    shapes = q.shape[1], latent.shape[1], sighting.row.shape[1] - latent.shape[1]
    assert shapes == (options["num_heads"], *widths), f"the model has heads and widths {shapes}"
    assert (positions.dim() == 2) == bool(options.get("mrope_section")), f"its positions are {positions.dim()}-D"

    # Some models move the pairs to the two halves of both Q and K, which attention scores do not notice.
    order = sighting.raw_qkv[1][0, 0, -rotary_dim:].argsort()
    q, k_pe = q[..., -rotary_dim:][..., order], k[:, 0, -rotary_dim:][:, order]
    q_pe = q[:1].repeat(len(q), 1, 1)  # The first token is at position 0.
    weight = norm_weight((latent_dim + rotary_dim * (options["norm"] == "row"),))
    row, weight = prepare(sighting.row, weight)
    cache = torch.zeros(1, *row.shape)
    op.prepare("cpu").execute(
        q_pe,
        *row.split(widths, dim=1),
        positions=positions,
        q_out=q_pe,
        weight=weight if options["norm"] else None,
        cache=cache,
        slots=torch.arange(len(row)),
    )
    assert_close("the latent", cache[0, :, :latent_dim], latent)
    assert_close("k_pe", cache[0, :, latent_dim:], k_pe)
    assert_close("Q", q_pe, q, any_scale=True)  # A factor on all of Q is the softmax scale.
